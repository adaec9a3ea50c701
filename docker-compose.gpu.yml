# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
#
# It needs the NVIDIA Container Toolkit on the host, and a driver for CUDA 13: version 580 or later.

services:
  worker:
    image: whisperq:0.1.0-cuda
    build:
      args:
        BUILD_IMAGE: ${CUDA_BUILD_IMAGE:-nvidia/cuda:13.0.2-devel-ubuntu24.04}
        RUNTIME_IMAGE: ${CUDA_RUNTIME_IMAGE:-nvidia/cuda:13.0.2-runtime-ubuntu24.04}
        FEATURES: cuda
        # Machine code for Ampere, Ada and Hopper. For Turing and for later cards, the driver compiles
        # the kernels at the first start. One entry, such as 89-real, builds faster.
        CUDA_ARCHITECTURES: ${CUDA_ARCHITECTURES:-75-virtual;80-real;90}
    environment:
      # Fail at the start, instead of running on the CPU unnoticed.
      WHISPERQ_ENGINE__DEVICE: gpu
      WHISPERQ_BATCH__MEMORY:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
