# Builds and checks a release. It publishes nothing: the files are the run's artifacts.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    # Debian's one archive has the Arm packages that the check needs.
    container: rust:1.95.0-bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: scripts/release
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist
          if-no-files-found: error

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: cpu
            files: docker-compose.yml
          - name: cuda
            files: docker-compose.yml:docker-compose.gpu.yml
    env:
      COMPOSE_FILE: ${{ matrix.files }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA
        if: matrix.name == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker compose build worker
      - run: docker save "$(docker compose config --format json | jq -r .services.worker.image)" | zstd -T0 -o image.tar.zst
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.name }}
          path: image.tar.zst
          compression-level: 0
