version: "2"

run:
  tests: true
  timeout: 10m

linters:
  default: standard
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - misspell
    - nilnesserr
    - nolintlint
    - revive
    - unconvert
    - wastedassign
  settings:
    depguard:
      rules:
        # Leaf packages have no domain knowledge.
        lib:
          list-mode: lax
          files: ["${base-path}/internal/lib/**", "!$test"]
          allow:
            - offing/internal/lib/
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # Storage knows nothing about registries.
        storage:
          list-mode: lax
          files: ["${base-path}/storage/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/storage
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # Shared types, the policy and the configuration loader depend on no component.
        types:
          list-mode: lax
          files: ["${base-path}/registry/*.go", "${base-path}/registry/policy/**", "${base-path}/internal/api/**", "${base-path}/internal/config/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/registry$
            - offing/registry/policy$
            - offing/storage/digest$
            - offing/internal/config$
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # The first stages of the pipeline do not import later ones.
        sources:
          list-mode: lax
          files: ["${base-path}/registry/{metadata,download,osv,upstream}/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/registry$
            - offing/registry/policy$
            - offing/storage/digest$
            - offing/registry/osv$
            - offing/registry/inspect/content$
            - offing/registry/upstream$
            - offing/storage$
            - offing/storage/replicated$
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # Evaluation and rendering use records, and no store or upstream.
        evaluation:
          list-mode: lax
          files: ["${base-path}/registry/{evaluate,index,inspect}/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/registry$
            - offing/registry/policy$
            - offing/storage/digest$
            - offing/registry/evaluate$
            - offing/registry/inspect
            - offing/registry/metadata$
            - offing/registry/osv$
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # The pipeline does not import the server or an ecosystem.
        pipeline:
          list-mode: lax
          files: ["${base-path}/registry/{mirror,query}/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/registry
            - offing/storage$
            - offing/storage/digest$
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # The ecosystem descriptor imports no ecosystem.
        descriptors:
          list-mode: lax
          files: ["${base-path}/internal/ecosystem/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/registry$
            - offing/registry/policy$
            - offing/storage/digest$
            - offing/internal/config
            - offing/internal/ecosystem
            - offing/registry/osv$
            - offing/registry/upstream$
            - offing/storage$
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # The server imports no ecosystem, client or agent package.
        server:
          list-mode: lax
          files: ["${base-path}/internal/server/**", "!$test"]
          allow:
            - offing/internal/api$
            - offing/internal/config
            - offing/internal/ecosystem
            - offing/internal/lib/
            - offing/internal/server
            - offing/registry
            - offing/storage
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # Client commands reach the server only through its API, so they do not link the AWS SDK.
        client:
          list-mode: lax
          files: ["${base-path}/internal/client/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/registry$
            - offing/registry/policy$
            - offing/storage/digest$
            - offing/internal/api$
            - offing/internal/config
            - offing/internal/ecosystem
            - offing/internal/client/
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # The same applies to agent containment. cmd/offing passes in the embedded mirror.
        agent:
          list-mode: lax
          files: ["${base-path}/internal/agent/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/registry$
            - offing/registry/policy$
            - offing/storage/digest$
            - offing/internal/api$
            - offing/internal/config
            - offing/internal/ecosystem
            - offing/internal/agent/
            - offing/internal/client/auditqueue$
            - offing/internal/client/setup$
            - offing/registry/upstream$
          deny: [{pkg: offing/, desc: see the import rules in docs/architecture.md}]
        # Every other directory is an ecosystem, and needs no entry here. It may import its own subpackages.
        ecosystems:
          list-mode: lax
          files: ["$all", "!${base-path}/{bench,cmd,deploy,internal,registry,storage,test}/**", "!$test"]
          allow:
            - offing/internal/lib/
            - offing/registry$
            - offing/registry/policy$
            - offing/storage/digest$
            - offing/internal/config
            - offing/internal/ecosystem
            - offing/registry/osv$
            - offing/registry/upstream$
            - offing/storage$
            - offing/storage/replicated$
          deny:
            - {pkg: offing/internal/, desc: an ecosystem uses only the interfaces of internal/ecosystem and registry}
            - {pkg: offing/registry/, desc: an ecosystem contains no policy or pipeline code}
            - {pkg: offing/storage/, desc: an ecosystem uses only the storage interfaces}
        aws:
          list-mode: lax
          files: ["$all", "!${base-path}/{bench,storage/s3,internal/testutil}/**", "!$test"]
          deny: [{pkg: github.com/aws/, desc: only storage/s3 uses the AWS SDK}]
    errcheck:
      exclude-functions:
        - (net/http.ResponseWriter).Write # The only cause is a client that has disconnected.
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,testing.TB"}]
        - name: context-keys-type
        - name: error-naming
        - name: error-return
        - name: errorf
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: unreachable-code
        - name: var-declaration
        - name: waitgroup-by-value
  exclusions:
    presets:
      - std-error-handling # Close, Flush, Fprint, Remove and Setenv.
    rules:
      - path: _test\.go
        linters: [bodyclose]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
