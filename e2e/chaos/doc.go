// Package chaos tests five real members under load: through seeded random faults, several at once,
// and through long runs without any. Every connection is held against docs/guarantees.md
// and its exceptions in docs/limits.md.
package chaos
