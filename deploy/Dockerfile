# From the root of the repository: docker build -f deploy/Dockerfile -t ohm:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin ohm

FROM debian:bookworm-slim
COPY --from=build /source/target/release/ohm /usr/local/bin/ohm
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/ohm
USER 65532:65532
ENV OHM_DIR=/var/lib/ohm/state
ENTRYPOINT ["ohm"]
CMD ["serve", "--kubernetes"]
