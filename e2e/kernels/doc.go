// Package kernels runs a cut of the other packages' tests on other kernels and on arm64, in emulated machines.
// Its tests build only with the tag "kernels": run `make test-kernels`.
package kernels
