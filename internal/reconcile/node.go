package reconcile

import (
	"go.uber.org/zap"

	"github.com/xdplb/xdplb/internal/agent"
)

// A Node is what every reconciler works on and reports to.
type Node struct {
	Tables  *Tables
	Pins    *Pins
	Board   *agent.Board
	Journal *agent.Journal
	Log     *zap.Logger
}
