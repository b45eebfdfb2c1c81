package netfilter

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/nftables"
	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/loader"
)

const (
	// inspectionInterval bounds how long the table stays away after `nft flush ruleset`.
	inspectionInterval = time.Second
	// retryInterval is longer, because each failure may make the kernel look for a module.
	retryInterval = 10 * time.Second
)

// A Keeper keeps xdplb's table as the VIPs need it. The table outlives it, as the dataplane does.
type Keeper struct {
	// VIPs takes all that this node serves.
	VIPs mailbox.Mailbox[[]VIP]

	log      *zap.Logger
	onRepair func(what string)
	problem  atomic.Pointer[error]

	conn    *nftables.Conn // nil after an error, which may leave answers unread
	written []chain
	known   bool // written is what the kernel was last given
	// natSeen stays true, because the connections that were translated need a NAT chain for as long as they last.
	natSeen bool
}

// NewKeeper returns one that changes nothing until it is Run and given VIPs.
func NewKeeper(log *zap.Logger, onRepair func(what string)) *Keeper {
	k := &Keeper{VIPs: mailbox.New[[]VIP](), log: log, onRepair: onRepair}
	k.problem.Store(new(error))
	return k
}

// Problem says what the VIPs lack for want of the table, or is nil. It is safe for concurrent use.
func (k *Keeper) Problem() error { return *k.problem.Load() }

// Run keeps the table until ctx ends.
func (k *Keeper) Run(ctx context.Context) error {
	defer k.disconnect()
	var vips []VIP
	var again <-chan time.Time
	for failing := false; ; {
		select {
		case <-ctx.Done():
			return nil
		case vips = <-k.VIPs:
		case <-again:
		}

		err := k.reconcile(vips)
		k.problem.Store(new(k.consequence(vips, err)))
		again = time.After(inspectionInterval)
		if err != nil && failing {
			again = time.After(retryInterval)
		} else if err != nil {
			k.log.Warn("the nftables table was not written, so a firewall that drops invalid packets may keep resets from clients", zap.Error(err))
		}
		if failing = err != nil; failing {
			k.disconnect()
		}
	}
}

func (k *Keeper) reconcile(vips []VIP) (err error) {
	if k.conn == nil {
		if k.conn, err = connect(); err != nil {
			return err
		}
	}
	if !k.natSeen && natUndoesSteering() && (steers(vips) || !k.known && k.inheritsNAT()) {
		if k.natSeen, err = usesNAT(k.conn); err != nil {
			return err
		}
	}

	// Without conntrack's word the dataplane would disown what a rule translates.
	chains := chainsFor(vips, k.natSeen && loader.AsksConntrack())
	unchanged := k.known && reflect.DeepEqual(chains, k.written)
	if unchanged && isIntact(k.conn, chains) {
		return nil
	}
	k.known = false
	if err := write(k.conn, chains); err != nil {
		return err
	}
	k.written, k.known = chains, true
	if unchanged {
		k.onRepair("the nftables table")
	}
	return nil
}

func (k *Keeper) inheritsNAT() bool {
	_, err := k.conn.ListChain(ownTable, steerChain.Name)
	return err == nil
}

func (k *Keeper) disconnect() {
	if k.conn != nil {
		_ = k.conn.CloseLasting()
		k.conn = nil
	}
}

// consequence turns the outcome of reconcile into what an operator needs to know. A host without
// nftables needs no table unless the config asks for what only that can do.
func (k *Keeper) consequence(vips []VIP, err error) error {
	const relayed = "connections for a `targetPort` or a bound listener pass through the agent, which hides their clients and ends them when it stops"
	const modules = "load the modules nf_tables, nft_ct, nft_nat and nft_chain_nat"
	switch {
	case err != nil && slices.ContainsFunc(vips, func(vip VIP) bool { return vip.DropOtherPorts }):
		return fmt.Errorf("`otherPorts: drop` is not in force: %s: %w", modules, err)
	case !k.natSeen || !steers(vips):
		return nil
	case err != nil:
		return fmt.Errorf("%s: %s: %w", relayed, modules, err)
	case !loader.AsksConntrack():
		return errors.New(relayed + ": " + ConntrackRemedy)
	default:
		return nil
	}
}

func steers(vips []VIP) bool { return len(forEach(vips, steerRules)) > 0 }
