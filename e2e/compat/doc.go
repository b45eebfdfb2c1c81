// Package compat holds the present build against the last release: it runs both in one cluster, and checks
// that what was written against the release still works. `make test-compat` runs it.
package compat
