name: Use an Offing mirror
description: >-
  Exchanges the job's OIDC token for a token of an Offing mirror, and configures the package managers on the runner.
  The job needs the permission "id-token: write", and offing on PATH or the inputs binary-url and binary-sha256.
inputs:
  server:
    description: The root URL of the mirror.
    required: true
  audience:
    description: The audience in the mirror's [[oidc]] section.
    default: offing
  binary-url:
    description: The URL of the offing binary for the runner.
    default: ""
  binary-sha256:
    description: The SHA-256 of that binary, from SHA256SUMS.
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      env:
        OFFING_SERVER: ${{ inputs.server }}
        OFFING_OIDC_AUDIENCE: ${{ inputs.audience }}
        BINARY_URL: ${{ inputs.binary-url }}
        BINARY_SHA256: ${{ inputs.binary-sha256 }}
      run: |
        if [[ -z ${ACTIONS_ID_TOKEN_REQUEST_URL:-} ]]; then
          echo '::error::The job has no OIDC token. Add "permissions: id-token: write" to it.'
          exit 1
        fi
        if [[ $BINARY_URL ]]; then
          directory=$(mktemp -d "$RUNNER_TEMP/offing.XXXXXX")
          curl --fail --silent --show-error --location --output "$directory/offing" "$BINARY_URL"
          read -r actual _ < <(sha256sum "$directory/offing" 2>/dev/null || shasum -a 256 "$directory/offing")
          if [[ $actual != "$BINARY_SHA256" ]]; then
            echo "::error::The binary has the SHA-256 $actual, which differs from the input binary-sha256."
            exit 1
          fi
          chmod +x "$directory/offing"
          echo "$directory" >>"$GITHUB_PATH"
          PATH=$directory:$PATH
        fi
        offing setup
