# A GitHub Actions workflow that installs through the mirror with no secret. Copy deploy/github-action to
# .github/actions/offing in the repository.
name: build
on: [push]
permissions:
  contents: read
  id-token: write
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/offing
        with:
          server: https://mirror.test
          binary-url: https://files.test/offing-linux-amd64
          binary-sha256: REPLACE-WITH-THE-CHECKSUM
      - run: npm install
      - if: failure()
        run: offing why
