# From the repository's root: docker build --file deploy/Dockerfile --tag warpline .
# This file has not been built or run.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package warpline

FROM python:3.12-slim-bookworm AS libraries
# Drivers 570 to 579 run only CUDA 12's code, so warpline chooses between the two NVRTCs when it starts.
# Only one NCCL fits the folder, and CUDA 12's runs on later drivers too.
RUN pip install --no-cache-dir --target /libraries \
    "nvidia-cuda-nvrtc==13.0.*" "nvidia-cuda-nvrtc-cu12==12.9.*" "nvidia-nccl-cu12==2.*"

FROM debian:bookworm-slim
# Debian keeps only the newest ca-certificates, so a pinned version would stop the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home warpline \
    && install --directory --owner warpline /cache
COPY --from=libraries /libraries /home/warpline/.local/share/warpline
COPY --from=build /source/target/release/warpline /usr/local/bin/warpline

# Models and compiled kernels go under /cache. The NVIDIA container runtime supplies the driver.
ENV HOME=/home/warpline XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["warpline"]
CMD ["serve", "--host", "0.0.0.0"]
