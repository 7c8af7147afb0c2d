#!/bin/sh
# Usage: install_test_libraries.sh PYTHON [heavy|published]
#
# Installs the real attention libraries that the tests run on a CPU. Each goes in a folder
# of its own under PYTHON's prefix: some break each other, and ordinary runs should not see them.
set -eu

case "$#${2-}" in
1 | 2heavy | 2published) ;;
*)
    echo "usage: $0 PYTHON [heavy|published]" >&2
    exit 2
    ;;
esac
python=$1
root=$("$python" -c 'import sys; print(sys.prefix)')/test-libraries
mkdir -p "$root"

pip() {
    "$python" -m pip --quiet --disable-pip-version-check "$@"
}

# install NAME PIP_ARGUMENT...: does nothing if NAME already holds exactly that.
install() {
    folder=$root/$1
    shift
    [ "$(cat "$folder/.installed" 2>/dev/null)" = "$*" ] && return
    echo "installing ${folder##*/} for the tests" >&2
    rm -rf "$folder.new"
    pip install --no-deps --no-compile --root-user-action=ignore --target "$folder.new" "$@"
    echo "$*" >"$folder.new/.installed"
    rm -rf "$folder"
    mv "$folder.new" "$folder"
}

# flash-attn's build imports torch, so it cannot be isolated. Skipping the CUDA extension leaves
# the Python layer and the Triton kernels.
install build_tools setuptools wheel ninja packaging psutil
(
    export PYTHONPATH="$root/build_tools"
    export FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE
    install flash_v2 --no-build-isolation flash-attn==2.8.3.post2 einops==0.8.2
)

if [ "${2-}" = heavy ]; then
    install flash_v4 flash-attn-4==4.0.0b43 quack-kernels==0.6.5 torch-c-dlpack-ext==0.1.5 \
        apache-tvm-ffi==0.1.16 nvidia-cutlass-dsl==4.9.0 nvidia-cutlass-dsl-libs-base==4.9.0 \
        nvidia-cutlass-dsl-libs-core==4.9.0 nvidia-cutlass-dsl-libs-cu12==4.9.0
    install flashinfer flashinfer-python==0.7.8 apache-tvm-ffi==0.1.16 portalocker==4.5.0 \
        requests==2.34.2 urllib3==2.8.1 certifi charset-normalizer
    install flash_mla sgl-flash-mla==1.0.0
fi

# Only their Triton kernels are imported, which need few or none of their other dependencies.
if [ "${2-}" = published ]; then
    set -- pybase64==1.5.4 pyzmq==27.3.0 \
        aiohttp==3.14.5 aiohappyeyeballs aiosignal attrs frozenlist multidict propcache yarl
    # vLLM's KDA and Mamba kernels import much of its engine.
    install vllm --ignore-requires-python vllm==0.35.0 "$@" apache-tvm-ffi==0.1.16 \
        cachetools==8.0.5 cbor2==6.4.0 llguidance==1.9.1 prometheus-client==0.27.0 \
        py-cpuinfo==9.0.0 uvloop==0.24.0 xgrammar==0.2.9
    install sglang sglang==1.0.1 meteorjson==3.13.0 msgspec==0.23.0 "$@"
    install fla fla-core==0.6.2
    install gpt_oss --ignore-requires-python gpt-oss==0.0.9
    install sageattention sageattention==1.0.6
    install conch --ignore-requires-python conch-triton-kernels==1.3
    (
        export PYTHONPATH="$root/build_tools" MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE
        install mamba_ssm --no-build-isolation mamba-ssm==2.3.2.post1
    )
    # This file imports its models, and so the CUDA extension that its Triton kernels do not use.
    : >"$root/mamba_ssm/mamba_ssm/__init__.py"
fi
