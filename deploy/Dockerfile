# From the project's root: docker build -f deploy/Dockerfile -t seawall .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN useradd --uid 10001 seawall && install -d -o seawall -m 700 /var/lib/seawall
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/seawall /usr/local/bin/
USER 10001
ENV STATE_DIRECTORY=/var/lib/seawall
VOLUME /var/lib/seawall
EXPOSE 8080 9090
ENTRYPOINT ["seawall"]
CMD ["run", "-c", "/etc/seawall/seawall.toml", "--watch"]
