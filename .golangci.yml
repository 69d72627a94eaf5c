version: "2"
run:
  timeout: 20m
  build-tags: [deep]
linters:
  default: standard
  enable:
    - bodyclose
    - containedctx
    - copyloopvar
    - errorlint
    - gocritic
    - gosec
    - lll
    - misspell
    - noctx
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    lll:
      line-length: 120
      tab-width: 4
    nolintlint:
      require-explanation: true
      require-specific: true
    gosec:
      excludes:
        - G204 # Tests and examples start servers and copies of themselves.
        - G702 # Likewise.
        - G304 # They read files by computed paths.
        - G703 # Likewise.
        - G404 # math/rand gives jitter and seeded schedules.
  exclusions:
    presets:
      - std-error-handling
formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/leaselock/leaselock
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
