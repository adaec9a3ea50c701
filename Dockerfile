# The base images are arguments: docker-compose.gpu.yml swaps in NVIDIA's.
ARG RUST_IMAGE=rust:1.95.0-slim-bookworm
ARG BUILD_IMAGE=debian:12.11-slim
ARG RUNTIME_IMAGE=debian:12.11-slim

FROM ${RUST_IMAGE} AS rust

FROM ${BUILD_IMAGE} AS manifests
COPY crates /crates
RUN find /crates -mindepth 2 ! -name Cargo.toml -delete

FROM ${BUILD_IMAGE} AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates cmake g++ git libclang-dev make \
    && rm -rf /var/lib/apt/lists/*
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
WORKDIR /src
ARG FEATURES=
# For the cuda feature, as CMake takes them. docker-compose.gpu.yml says what these cover.
ARG CUDA_ARCHITECTURES="75-virtual;80-real;90"
ENV CMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}
# whisper-rs links culibos, which only a static cuBLAS calls, and which CUDA 13 packages apart.
RUN ar rc /usr/lib/libculibos.a
# The dependencies, whisper.cpp among them, get a layer of their own.
COPY .cargo .cargo
COPY Cargo.toml Cargo.lock ./
COPY --from=manifests /crates crates
RUN for crate in . crates/*; do mkdir $crate/src && touch $crate/src/lib.rs; done \
    && mkdir benches && touch benches/fleet.rs \
    && cargo build --release --locked --lib --features "$FEATURES"
COPY config config
COPY crates crates
COPY samples samples
COPY src src
RUN touch src/lib.rs crates/*/src/lib.rs \
    && cargo build --release --locked --features "$FEATURES" && strip target/release/whisperq

FROM ${RUNTIME_IMAGE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates curl ffmpeg libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home whisperq \
    && install -d -o whisperq /models
COPY --from=build /src/target/release/whisperq /usr/local/bin/
USER 10001
# A GPU's driver compiles the kernels that were not built for it, which takes minutes unless it is kept.
ENV XDG_CACHE_HOME=/models CUDA_CACHE_PATH=/models/cuda CUDA_CACHE_MAXSIZE=4294967296
ENTRYPOINT ["whisperq"]
CMD ["serve"]
