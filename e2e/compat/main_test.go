package compat

import (
	"log"
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

// present is the xdplb under test.
var present string

func TestMain(m *testing.M) {
	workload.Main()
	if err := labtest.WithBinary(func(path string) { present = path; m.Run() }); err != nil {
		log.Fatal(err)
	}
}
