# docker build -t offing .
# docker run -p 127.0.0.1:7447:7447 -v offing:/data -e OFFING_ADMIN_TOKEN -e OFFING_ANONYMOUS=default offing
#
# The server listens on all of the container's interfaces, so it requires a token from every caller.
# OFFING_ANONYMOUS=default lets anyone who can reach the port install packages and request exceptions.

FROM --platform=$BUILDPLATFORM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -ldflags='-s -w' -o /out/offing ./cmd/offing \
    && mkdir -p /out/writable/data /out/writable/tmp

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/offing /usr/local/bin/offing
COPY --from=build --chown=65532:65532 /out/writable/ /
USER 65532:65532
# The store is in /data/offing/store, and the disk cache for S3 is in /data/cache.
ENV PATH=/usr/local/bin HOME=/data XDG_DATA_HOME=/data XDG_CACHE_HOME=/data/cache OFFING_LISTEN=0.0.0.0:7447
VOLUME /data
EXPOSE 7447
ENTRYPOINT ["offing"]
CMD ["serve"]
