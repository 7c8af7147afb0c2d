// Draws the charts, and keeps the filters, the address and the page in step.
(() => {
  "use strict";

  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const form = document.getElementById("filters");
  const dark = matchMedia("(prefers-color-scheme: dark)");

  // Charts. Each is drawn once it is near the screen.

  const BAR_HEIGHT = 28;
  const charts = JSON.parse(document.getElementById("charts").textContent);
  const plots = all(".plot").map((element) => ({
    element,
    figure: element.closest("figure"),
    chart: charts[element.dataset.chart],
    points: charts[element.dataset.chart].points,
    cursor: -1,
    isNear: false,
    isStale: true,
    drawing: Promise.resolve(),
  }));

  function theme() {
    const style = getComputedStyle(document.body);
    const [text, muted, line] = ["--text", "--muted", "--line"].map((name) =>
      style.getPropertyValue(name),
    );
    return {
      background: "transparent",
      font: style.fontFamily,
      view: { stroke: null },
      rule: { color: text },
      text: { color: text },
      axis: {
        labelColor: muted, labelFontSize: 11, titleColor: muted, titleFontWeight: 500,
        gridColor: line, domainColor: line, tickColor: line,
      },
    };
  }

  function drawingOf(plot) {
    const hasOneLength = new Set(plot.points.map((point) => point.length)).size === 1;
    if (!plot.chart.bars || !hasOneLength) return plot.chart.lines;
    return { ...plot.chart.bars, height: BAR_HEIGHT * plot.points.length };
  }

  async function draw(plot) {
    const width = plot.element.clientWidth;
    if (!plot.isStale || !plot.isNear || !width || !plot.points.length) return;
    plot.isStale = false;
    plot.embedded?.finalize();
    const specification = {
      ...drawingOf(plot),
      width,
      autosize: { type: "fit-x", contains: "padding" },
      config: theme(),
      datasets: { points: structuredClone(plot.points) },
    };
    const tooltip = { theme: dark.matches ? "dark" : "light" };
    const options = { actions: false, renderer: "svg", tooltip };
    plot.embedded = await vegaEmbed(plot.element, specification, options);
    plot.embedded.view.addEventListener("click", (_, item) => {
      if (item?.datum?.backend) readOut(plot, item.datum);
    });
  }

  function schedule(plot) {
    plot.drawing = plot.drawing.then(() => draw(plot)).catch(console.error);
  }

  function redraw(plot) {
    plot.isStale = true;
    schedule(plot);
  }

  // Shows in text what a tooltip shows, for a keyboard or a finger.
  function readOut(plot, point) {
    const text = plot.chart.figures.map((field) => `${field}: ${point[field]}`).join(" · ");
    plot.figure.querySelector("output").textContent = text;
  }

  function stepThrough(plot, event) {
    const move = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!move || event.altKey) return;
    event.preventDefault();
    plot.cursor = Math.max(0, Math.min(plot.points.length - 1, plot.cursor + move));
    readOut(plot, plot.points[plot.cursor]);
  }

  for (const plot of plots) {
    const onMove = (entries) => {
      plot.isNear = entries.at(-1).isIntersecting;
      schedule(plot);
    };
    new IntersectionObserver(onMove, { rootMargin: "600px" }).observe(plot.element);
    plot.element.addEventListener("keydown", (event) => stepThrough(plot, event));
  }
  let pageWidth = innerWidth;
  addEventListener("resize", () => {
    if (innerWidth !== pageWidth) plots.forEach(redraw);
    pageWidth = innerWidth;
  });
  dark.addEventListener("change", () => plots.forEach(redraw));

  // Commands to copy.

  async function copy(button) {
    const command = button.closest(".command").querySelector("pre");
    getSelection().selectAllChildren(command);
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected: now copy it"; // a page served over http has no clipboard
    }
  }

  for (const button of all(".copy")) {
    button.hidden = false;
    button.addEventListener("click", () => copy(button));
  }

  // Filters. The address holds them, and they reach only the section on speed.

  if (!form) return;
  const section = form.closest("section");
  const boxes = all("[name=backend]", form);
  const FIELDS = ["shape", "op", "mode"];

  function addressOfForm() {
    const address = new URLSearchParams();
    for (const name of FIELDS) {
      if (form.elements[name].value) address.set(name, form.elements[name].value);
    }
    for (const box of boxes) {
      if (!box.checked) address.append("without", box.value);
    }
    return address;
  }

  function fillForm(address) {
    for (const name of FIELDS) {
      const field = form.elements[name];
      field.value = address.get(name) ?? "";
      if (field.selectedIndex === -1) field.value = ""; // this report has no such choice
    }
    for (const box of boxes) box.checked = !address.getAll("without").includes(box.value);
  }

  // A number must match whole, or s128 would also find s1280.
  function hasWord(shape, word) {
    const escaped = word.replace(/[^a-z0-9]/g, "\\$&");
    const before = /^\d/.test(word) ? "(?<!\\d)" : "";
    const after = /\d$/.test(word) ? "(?!\\d)" : "";
    return new RegExp(before + escaped + after).test(shape.toLowerCase());
  }

  function matchesCase({ op, mode, shape }) {
    const words = form.elements.shape.value.toLowerCase().split(/\s+/).filter(Boolean);
    return (
      ["", op].includes(form.elements.op.value) &&
      ["", mode].includes(form.elements.mode.value) &&
      words.every((word) => hasWord(shape, word))
    );
  }

  // Shows the fastest of the ticked backends, with its lead over the next of them.
  function rank(group, ticked) {
    const rows = all("[data-ranked]", group);
    const [first, second] = rows.filter((row) => ticked.has(row.dataset.ranked));
    for (const row of rows) row.hidden = row !== first;
    group.querySelector(".unranked").hidden = Boolean(first);
    if (!first) return;
    const leads = JSON.parse(first.dataset.leads);
    const lead = second ? leads[rows.indexOf(second) - rows.indexOf(first) - 1] : leads.at(-1);
    first.querySelector(".lead").textContent = lead;
  }

  function filterPlot(plot, ticked) {
    const points = plot.chart.points.filter((each) => ticked.has(each.backend) && matchesCase(each));
    const isSame = points.length === plot.points.length && points.every((p, n) => p === plot.points[n]);
    plot.figure.hidden = points.length === 0;
    if (isSame) return;
    Object.assign(plot, { points, cursor: -1 });
    plot.figure.querySelector("output").textContent = "";
    redraw(plot);
  }

  function applyFilters() {
    const ticked = new Set(boxes.filter((box) => box.checked).map((box) => box.value));
    for (const element of all("[data-backend]", section)) {
      element.hidden = !ticked.has(element.dataset.backend);
    }
    for (const table of all(".case", section)) {
      const isEmpty = !table.querySelector("[data-backend]:not([hidden])");
      table.hidden = isEmpty || !matchesCase(table.dataset);
    }
    for (const group of all(".rankings tbody", section)) {
      group.hidden = !matchesCase(group.dataset);
      rank(group, ticked);
    }
    for (const plot of plots) {
      if (section.contains(plot.element)) filterPlot(plot, ticked);
    }
    for (const device of all(".device", section)) {
      device.hidden = !device.querySelector(".case:not([hidden])");
    }
    document.getElementById("nothing").hidden = Boolean(section.querySelector(".device:not([hidden])"));
    // A link within the page must carry the filters along.
    for (const link of links) {
      const address = addressOfForm();
      address.set("at", link.dataset.section);
      link.hash = address;
    }
  }

  const links = all("a[href^='#']");
  for (const link of links) {
    link.dataset.section = link.hash.slice(1);
    link.addEventListener("click", () => goTo(link.dataset.section));
  }

  function goTo(id) {
    const target = document.getElementById(id);
    target?.setAttribute("tabindex", "-1");
    target?.focus({ preventScroll: true });
    target?.scrollIntoView();
  }

  let isTyping = false;

  // Each change is a step for the Back button, but a word that is typed is only one.
  function onChange(isTyped) {
    const address = addressOfForm();
    if (address.size) address.set("at", section.id);
    const url = new URL(location);
    url.hash = address;
    applyFilters();
    if (url.href === location.href) return;
    history[isTyped && isTyping ? "replaceState" : "pushState"](null, "", url);
    isTyping = isTyped;
  }

  function showAddress() {
    const address = new URLSearchParams(location.hash.slice(1));
    isTyping = false;
    fillForm(address);
    applyFilters();
    return address;
  }

  form.addEventListener("input", (event) => event.target.type === "search" && onChange(true));
  form.addEventListener("change", (event) => event.target.type !== "search" && onChange(false));
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("reset", (event) => {
    event.preventDefault();
    if (!form.contains(document.activeElement)) form.elements.shape.focus();
    fillForm(new URLSearchParams());
    onChange(false);
  });
  addEventListener("popstate", showAddress);
  form.hidden = false;
  goTo(showAddress().get("at"));
})();
