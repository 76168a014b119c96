version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - forbidigo
    - gocheckcompilerdirectives
    - gocritic
    - godox
    - makezero
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    forbidigo:
      forbid:
        - pattern: ^(fmt\.Print(f|ln)?|print(ln)?|os\.Exit|log\.(Fatal|Panic|Print)(f|ln)?)$
          msg: a library neither prints nor exits in its user's process
    gocritic:
      disabled-checks: [appendAssign, ifElseChain]
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-keys-type
        - name: error-naming
        - name: error-strings
        - name: errorf
        - name: exported
          arguments: [disableStutteringCheck]
        - name: increment-decrement
        - name: indent-error-flow
        - name: range
        - name: receiver-naming
        - name: time-equal
        - name: unreachable-code
        - name: var-declaration
  exclusions:
    rules:
      - path: (^cmd/|(^|/)main\.go$|_test\.go$)
        linters: [forbidigo]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
