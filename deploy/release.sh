#!/bin/sh
# Builds static binaries for Linux, macOS and Windows on amd64 and arm64, a CycloneDX software bill of materials (SBOM)
# for each, and the checksums of both.
#
#   deploy/release.sh [VERSION [OUTPUT_DIRECTORY]]
#
# VERSION defaults to the output of git describe, and OUTPUT_DIRECTORY to dist in the checkout. TARGETS limits the
# platforms, as in TARGETS="linux-amd64 darwin-arm64".
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
version=${1:-$(git -C "$root" describe --tags --always --dirty 2>/dev/null || echo dev)}
case $version in
-* | *[!A-Za-z0-9._+-]*)
	echo "usage: release.sh [VERSION [OUTPUT_DIRECTORY]]; VERSION may contain only letters, digits and . _ + -" >&2
	exit 2
	;;
esac
mkdir -p "${2:-$root/dist}"
cd "${2:-$root/dist}"
rm -f SHA256SUMS # A failed build must not leave stale checksums.

tools_directory=$(mktemp -d)
trap 'rm -rf "$tools_directory"' EXIT
GOBIN=$tools_directory go install github.com/CycloneDX/cyclonedx-gomod/cmd/cyclonedx-gomod@v1.10.0

set --
for target in ${TARGETS:-linux-amd64 linux-arm64 darwin-amd64 darwin-arm64 windows-amd64 windows-arm64}; do
	os=${target%-*}
	name=offing-$version-$target$(GOOS=$os go env GOEXE)
	echo "$name" >&2
	CGO_ENABLED=0 GOOS=$os GOARCH=${target#*-} go build -C "$root" -trimpath \
		-ldflags="-s -w -X main.release=$version" -o "$PWD/$name" ./cmd/offing
	"$tools_directory/cyclonedx-gomod" bin -json -std -version "$version" -output "$name.cdx.json" "$name"
	set -- "$@" "$name" "$name.cdx.json"
done

if command -v sha256sum >/dev/null; then
	sha256sum "$@"
else
	shasum -a 256 "$@"
fi >SHA256SUMS
echo "$PWD/SHA256SUMS"
