package control

import (
	"context"
	"errors"
	"fmt"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/source"
)

// An adminHandler serves status, drain, metrics and probes.
type adminHandler struct {
	node    *node
	config  config.Config // at the start; its role and its metrics address don't change
	server  *admin.Server
	metrics *admin.Metrics
}

func listenForAdmin(n *node, cfg config.Config) (*adminHandler, error) {
	server, err := admin.Listen(cfg.MetricsAddress)
	if err != nil {
		return nil, err
	}
	server.Pprof = n.options.Pprof
	h := &adminHandler{node: n, config: cfg, server: server}
	h.metrics = admin.NewMetrics(h)
	return h, nil
}

func (h *adminHandler) Run(ctx context.Context) error { return h.server.Run(ctx, h, h.metrics) }

func (*adminHandler) Follow(*agent.State) {}

func (h *adminHandler) Describe(status *admin.Status) {
	if h.server.MetricsTaken() {
		taken := source.TakenPort(h.config.MetricsAddress.Port(), "metrics and probes are not served")
		status.Warn(fmt.Errorf("%w, or set `metricsAddress`", taken))
	}
	if downgradeRequested() {
		status.Warn(errors.New("`xdplb downgrade` was run: install the last release now, or restart this agent to stay with this version"))
	}
}

func (h *adminHandler) Status(ctx context.Context) (admin.Status, error) {
	status, err := h.node.loop.Status(ctx)
	if err == nil {
		status.Counters, err = h.node.Tables.Counters()
	}
	return status, err
}

func (h *adminHandler) SetDrained(ctx context.Context, drained bool) error {
	if h.config.Role == config.RoleClient {
		return errors.New("this node has --role client and serves nothing: drain a master instead")
	}
	if err := h.node.memo.setDrained(drained); err != nil {
		return err
	}
	h.node.Board.Post(func(facts *agent.Facts) { facts.Drained = h.node.memo.drained() })
	_, err := h.node.loop.Status(ctx) // It returns once a step has acted on that.
	return err
}
