// Package chaos tests real members under load, in each way to deploy them: through seeded random faults, several at
// once, and through long runs without any. Every connection is held against plain TCP, docs/guarantees.md
// and its exceptions in docs/limits.md.
package chaos
