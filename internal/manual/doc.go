// Package manual has no code. Its tests check that what refers to the documentation leads somewhere.
package manual
