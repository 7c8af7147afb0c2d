"""Headless Chromium, which can reach no host."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.support.ui import WebDriverWait


def start():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium and driver, "needs chromium and chromedriver (Debian: chromium-driver) on PATH"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("headless", "disable-dev-shm-usage", "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, Service(driver))


def emulate(browser, width=1280, scheme="light", height=3000):
    is_phone = width < 600
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_phone}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def find(page, selector):
    return page.find_element("css selector", selector)


def texts(page, selector):
    """Returns the text of each visible element that matches."""
    script = "return [...document.querySelectorAll(arguments[0])]"
    script += ".filter(e => e.checkVisibility()).map(e => (e.innerText ?? e.textContent).trim())"
    return page.execute_script(script, selector)


def until(page, script):
    WebDriverWait(page, 20, 0.05).until(lambda _: page.execute_script(f"return {script}"))


def expect(page, selector, amount):
    WebDriverWait(page, 20, 0.05).until(lambda _: len(texts(page, selector)) == amount)
