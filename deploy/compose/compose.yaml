# A mirror on 127.0.0.1:7447, with its store in SeaweedFS. In this directory:
#
#   (umask 077; printf 'OFFING_ADMIN_TOKEN=offing_%s\nS3_SECRET=%s\n' $(openssl rand -hex 16) $(openssl rand -hex 16) >.env)
#   docker compose up -d
#
# Anyone who can reach the port can install packages and request exceptions. Before you expose it, read docs/control.md.
name: offing

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: offing
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set a random value in .env; see the comment at the top of compose.yaml}

services:
  offing:
    build: ../..
    restart: unless-stopped
    depends_on:
      bucket:
        condition: service_completed_successfully
    environment:
      <<: *credentials
      OFFING_ADMIN_TOKEN: ${OFFING_ADMIN_TOKEN:?set a random value in .env; see the comment at the top of compose.yaml}
      OFFING_ANONYMOUS: default
      OFFING_STORAGE: s3://offing/store
      OFFING_S3_ENDPOINT: http://s3:8333
      NO_PROXY: s3
      TMPDIR: /data # The OSV archive is downloaded to a temporary file.
    ports:
      - 127.0.0.1:7447:7447
    networks: [default, store]
    volumes:
      - cache:/data
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 75s

  # Write access to the store is equivalent to admin access, and SeaweedFS requires
  # credentials only on its S3 port. Attach no other service to the network "store".
  s3:
    image: &seaweedfs chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *credentials
    networks: [store]
    volumes:
      - store:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60

  # Creates the bucket if it does not exist.
  bucket:
    image: *seaweedfs
    network_mode: service:s3
    depends_on:
      s3:
        condition: service_healthy
    entrypoint:
      - sh
      - -c
      - |
        sleep 20 # After startup, SeaweedFS delays writes for longer than the timeout of the mirror's store probe.
        run_weed_shell() { echo "$$1" | weed shell -master=127.0.0.1:9333; }
        run_weed_shell s3.bucket.list | grep -qw offing || run_weed_shell 's3.bucket.create -name offing'

networks:
  store:
    internal: true

volumes:
  cache:
  store:
