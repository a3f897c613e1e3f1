# A GitLab CI job that installs through the mirror with no secret. Its image must contain offing.
build:
  image: registry.example.test/build
  id_tokens:
    OFFING_OIDC_TOKEN:
      aud: offing
  variables:
    OFFING_SERVER: https://mirror.test
  script:
    - offing setup
    - npm install
