#!/bin/sh
# Runs SeaweedFS in the foreground as an S3 server for tests, on loopback only.
#
#   start.sh DIR PORT
#
# DIR is its data directory. S3 is served on PORT, and the seven ports after it are
# used too. Point tests at it with OFFING_TEST_S3=http://127.0.0.1:PORT.
set -eu

if [ $# -ne 2 ]; then
	echo "usage: start.sh DIR PORT" >&2
	exit 2
fi
port=$2
mkdir -p "$1"
cd "$1"

# With an identity configured, SeaweedFS verifies every signature.
cat >s3.json <<'JSON'
{"identities": [{
  "name": "offing-test",
  "credentials": [{"accessKey": "offing-test", "secretKey": "offing-test-secret"}],
  "actions": ["Admin", "Read", "Write", "List", "Tagging"]
}]}
JSON

# Each bucket has its own volumes, so allocate them one at a time.
cat >master.toml <<'TOML'
[master.volume_growth]
copy_1 = 1
TOML

exec weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 \
	-master.telemetry=false -master.volumeSizeLimitMB=256 \
	-master.port=$((port + 2)) -master.port.grpc=$((port + 3)) \
	-volume.port=$((port + 4)) -volume.port.grpc=$((port + 5)) \
	-volume.max=2000 -volume.minFreeSpace=0 -volume.preStopSeconds=0 \
	-filer.port=$((port + 6)) -filer.port.grpc=$((port + 7)) -filer.localSocket=filer.sock \
	-s3 -s3.config=s3.json -s3.ip.bind=127.0.0.1 -s3.localSocket=s3.sock \
	-s3.port="$port" -s3.port.grpc=$((port + 1)) -s3.port.iceberg=0
