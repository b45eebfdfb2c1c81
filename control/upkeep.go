package control

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"github.com/google/renameio/v2"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/source"
	"github.com/xdplb/xdplb/loader/table"
)

// drainedPath is an empty file, which exists while the node is drained permanently.
const drainedPath = config.StateDirectory + "/drained"

// dismissalTime is how long a member goes on saying that one has left. It outlasts the wait of `xdplb uninstall`.
const dismissalTime = 2 * time.Minute

// reloadPatience is how long a restart waits for the agent to take a config that was just edited.
const reloadPatience = 3 * time.Second

// ErrRestart is what Run returns when the agent has stopped so as to be started again.
var ErrRestart = errors.New("the agent was asked to restart")

var errClientServesNothing = errors.New("this node has --role client, and is no member: run that on a master")

func isDrainedPermanently() bool {
	_, err := os.Stat(drainedPath)
	return err == nil
}

func (h *adminHandler) SetDrained(ctx context.Context, drained bool) error {
	if h.role == config.RoleClient {
		return errors.New("this node has --role client and serves nothing: drain a master instead")
	}
	if !drained && isDrainedPermanently() {
		if err := os.Remove(drainedPath); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if err := h.node.memo.setDrained(drained); err != nil {
		return err
	}
	return h.post(ctx, func(facts *agent.Facts) { facts.Drained = h.node.memo.drained() })
}

// post returns once a step has acted on the change.
func (h *adminHandler) post(ctx context.Context, change func(*agent.Facts)) error {
	h.node.Board.Post(change)
	_, err := h.node.loop.Status(ctx)
	return err
}

func (h *adminHandler) DrainPermanently(ctx context.Context) error {
	if h.role == config.RoleClient {
		return errClientServesNothing
	}
	err := os.MkdirAll(filepath.Dir(drainedPath), 0o700)
	if err == nil {
		err = renameio.WriteFile(drainedPath, nil, 0o600)
	}
	if err != nil {
		return fmt.Errorf("%w; a pod or unit from an older version can't write there, so run `xdplb install` first", err)
	}
	return h.SetDrained(ctx, true)
}

func (h *adminHandler) SayGoodbye(ctx context.Context) error {
	if h.role == config.RoleClient {
		return nil
	}
	return h.dismiss(ctx, h.node.Board.Facts().ID)
}

func (h *adminHandler) Forget(ctx context.Context, name string) error {
	if h.role == config.RoleClient {
		return errClientServesNothing
	}
	status, err := h.node.loop.Status(ctx)
	if err != nil {
		return err
	}
	member, err := goneMember(status.VIPs, name)
	if err != nil {
		return err
	}
	return h.dismiss(ctx, member)
}

func goneMember(vips []admin.VIP, name string) (gone table.MemberID, err error) {
	address, _ := netip.ParseAddr(name)
	isMeant := func(m plan.MemberView) bool {
		return name != "" && m.Hostname == name || m.ID.Addr == address || address.IsValid() && m.Address == address
	}
	for _, vip := range vips {
		for _, m := range vip.Members {
			switch {
			case !isMeant(m):
			case m.Gone:
				gone = m.ID
			case m.Self:
				err = errors.New("that is this node: `xdplb uninstall` takes it out")
			case m.Live:
				err = fmt.Errorf("member %s is there: run `xdplb uninstall` on it, or turn it off", m.ID)
			default:
				err = fmt.Errorf("member %s is silent, but not yet taken for Gone: try again in a moment, or see `xdplb status`", m.ID)
			}
		}
	}
	switch {
	case gone.IsValid(): // Its replacement may have the same hostname.
		return gone, nil
	case err == nil:
		err = fmt.Errorf(`this node knows no member "%s": give an address or a hostname that "xdplb status" lists`, printable.Line(name, 64))
	}
	return gone, err
}

func (h *adminHandler) dismiss(ctx context.Context, member table.MemberID) error {
	time.AfterFunc(dismissalTime, func() {
		h.node.Board.Post(func(facts *agent.Facts) { facts.Dismissed = facts.Dismissed[1:] })
	})
	return h.post(ctx, func(facts *agent.Facts) { facts.Dismissed = append(slices.Clip(facts.Dismissed), member) })
}

// Restart is refused where the next agent might not start. Only a change of role can't be tried on this one first.
func (h *adminHandler) Restart(ctx context.Context) error {
	for deadline := time.Now().Add(reloadPatience); ctx.Err() == nil; time.Sleep(reloadPatience / 30) {
		next, err := source.LoadSettings(h.node.options.Source)
		switch {
		case err != nil:
			return fmt.Errorf("the agent runs on, since it could not start again: %w", err)
		case next.Config.Role != h.role || reflect.DeepEqual(next, h.node.Board.Facts().Settings):
			h.restart()
			return nil
		case time.Now().After(deadline):
			return errors.New("the agent runs on, since it has not accepted the new config and might not start with it: `xdplb status` says why")
		}
	}
	return ctx.Err()
}
