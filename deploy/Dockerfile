# From the repository's root: docker build --file deploy/Dockerfile --tag warpline .
# This file has not been built or run.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package warpline

FROM python:3.12-slim-bookworm AS libraries
RUN pip install --no-cache-dir --target /libraries "nvidia-cuda-nvrtc==13.0.*" nvidia-nccl-cu13

FROM debian:bookworm-slim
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
