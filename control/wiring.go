package control

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/announce"
	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/liveness"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/control/version"
	"github.com/xdplb/xdplb/internal/advertise"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/hook"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/internal/reconcile"
	"github.com/xdplb/xdplb/internal/source"
	"github.com/xdplb/xdplb/loader/table"
)

// A wiring is all in which the two roles differ. Making one does all that can fail at once, and changes
// nothing that node.abandon would not undo.
type wiring struct {
	prober      agent.Prober
	members     agent.Members
	watchdog    agent.Watchdog
	advertisers []agent.Advertiser
	parts       []part
	// admit puts changed settings in force, or changes nothing.
	admit func(*agent.Settings) error
}

// start adds the parts that both roles have.
func (n *node) start(w wiring) (*agent.Agent, []part, error) {
	facts := n.Board.Facts()
	parts := slices.Concat(w.parts, []part{
		source.NewSettings(n.options.Source, n.options.Reload, facts.Settings, n.admin.admitting(w.admit)),
		source.NewNames(n.Board),
		source.NewServed(source.ServedPath, facts.Settings.Config, n.found),
		source.NewChecks(n.Board, n.admin.metrics.ObserveCheck),
		source.NewSigns(n.Board, n.Tables.Dataplane, n.lists),
		reconcile.NewResets(n.Node),
		n.hook,
		n.admin,
	})
	touched := agent.Parts{Kernel: n.Tables, Prober: w.prober, Members: w.members, Watchdog: w.watchdog, Advertisers: w.advertisers, Journal: n.Journal}
	for _, p := range parts {
		touched.Followers = append(touched.Followers, p)
	}

	lease, err := n.Tables.Lease()
	if err != nil {
		return nil, nil, err
	}
	identity := plan.Identity{ID: facts.ID, Instance: n.Tables.Instance(), Hostname: printable.Line(hostname(), 64), Version: version.String()}
	started, err := agent.New(time.Now(), agent.Start{Identity: identity, Settings: facts.Settings, Table: n.found, Lease: lease}, touched)
	return started, parts, err
}

func hostname() string {
	name, _ := os.Hostname() // A node can do without one.
	return name
}

// wireClient makes a node that only steers its own connections. It has no key and no gossip.
func wireClient(n *node) (wiring, error) {
	if err := n.pin(); err != nil {
		return wiring{}, err
	}
	if err := n.hook.Attach(); err != nil {
		return wiring{}, fmt.Errorf("a client is nothing but the connect hook, and %w", err)
	}
	if wasMember := n.found.Self.IsValid(); wasMember {
		if err := errors.Join(advertise.RemoveRoutes(), host.NewKeeper(n.memo).Serve(nil), host.ReleaseNATPorts(), netfilter.Remove(), n.Tables.DetachAll()); err != nil {
			return wiring{}, err
		}
	}
	return wiring{
		parts: []part{source.NewMasters(n.Board, n.Journal)},
		admit: func(next *agent.Settings) error {
			n.Board.Post(func(facts *agent.Facts) { facts.Settings = next })
			return nil
		},
	}, nil
}

// wireMember makes a node that may hold VIPs and serve them.
func wireMember(n *node) (wiring, error) {
	settings := n.Board.Facts().Settings
	sites := source.NewSites(n.Board, n.Tables.Table)
	place, err := sites.Locate(settings.Config)
	if err != nil {
		return wiring{}, err
	}

	sender, err := frame.NewSender()
	if err != nil {
		return wiring{}, err
	}
	n.closers = append(n.closers, sender)
	notices := reconcile.NewNoticeBox(n.Tables.Instance())
	// A port that accepts is a sign of life. Until a new dataplane answers echoes, the others would credit that to
	// the one that was here before a reboot, and leave its clients waiting.
	members, err := source.ListenForMembers(cluster.Options{
		Self: place.ID, Keys: settings.Keys, Log: n.Log, OnConnections: n.lists.Keep, OnNotice: notices.Receive, AcceptLater: !n.adopted,
	}, sender)
	if err != nil {
		return wiring{}, err
	}
	n.closers = append(n.closers, members)
	sites.Rename = members.Rename

	// A new node must not join as another's duplicate. One that serves already goes on, and warns, because to
	// leave would break its connections.
	if !n.adopted {
		members.AskForDuplicate(place.Sites.KnownAs(settings.Config.VIPs), settings.Keys)
	}
	if err := members.Duplicate(); err != nil {
		return wiring{}, err
	}
	if err := n.pin(); err != nil {
		return wiring{}, err
	}
	attachments := reconcile.NewAttachments(n.Node)
	err = attachments.Try(settings.Config, place.Sites, func() error {
		_ = n.hook.Attach()        // A member can do without it, and its reconciler says what that costs.
		return members.Duplicate() // A busy duplicate may have answered late.
	})
	if err != nil {
		return wiring{}, err
	}
	if err := members.Accept(); err != nil {
		return wiring{}, err
	}
	sites.Accept(settings, place)
	balancer := reconcile.NewBalancer(n.Node, notices, members.SendNotice)
	n.admin.server.Balancer = balancer

	return wiring{
		prober:   liveness.NewProber(n.Tables.Dataplane, sender),
		members:  members,
		watchdog: n.newWatchdog(),
		advertisers: []agent.Advertiser{
			advertise.NewNeighbours(func(link table.Link, vip netip.Addr) error { return announce.Claim(sender, link, vip) }),
		},
		parts: []part{
			sites,
			members,
			source.NewOwnBackends(n.Board, n.Tables.Dataplane, n.admin.metrics.ObserveCheck),
			source.NewSelfTests(n.Board, n.Tables.Dataplane, n.Log),
			source.NewSurveys(n.Board, sender),
			source.NewHops(n.Board),

			attachments,
			reconcile.NewTrials(attachments),
			reconcile.NewRoutes(n.Node, host.NewKeeper(n.memo)),
			reconcile.NewDelivery(n.Node),
			reconcile.NewNATPorts(),
			reconcile.NewReplicas(n.Node, n.lists, members.ShareConnections),
			reconcile.NewOrphans(n.Node, n.lists, members.ShareConnections),
			balancer,

			advertise.NewBGP(n.Board, n.Journal, n.Tables.Dataplane),
			advertise.NewRoutes(n.Board, n.Journal),
			advertise.NewNotify(hook.Host{Root: os.Getenv(hook.RootVariable)}.Call, hostname(), n.Board, n.Journal.Record),
		},
		admit: func(next *agent.Settings) error { return admitToMember(next, sites, attachments, members) },
	}, nil
}

// newWatchdog returns nil where the kernel refuses one.
func (n *node) newWatchdog() agent.Watchdog {
	watchdog, err := n.Tables.NewWatchdog()
	if err != nil {
		n.Log.Info("this kernel gives no watchdog, so as a standby the agent uses more CPU, and takes over a little later", zap.Error(err))
		return nil
	}
	n.closers = append(n.closers, watchdog)
	return watchdog
}

func admitToMember(next *agent.Settings, sites *source.Sites, attachments *reconcile.Attachments, members *source.Members) error {
	place, err := sites.Locate(next.Config)
	if err != nil {
		return err
	}
	err = attachments.Try(next.Config, place.Sites, func() error {
		if err := members.SetKeys(next.Keys); err != nil {
			return err
		}
		sites.Accept(next, place)
		return nil
	})
	if err != nil {
		return source.TrialError{Err: err}
	}
	return nil
}
