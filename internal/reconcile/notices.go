package reconcile

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/balance"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A NoticeBox is where the members' notices and this node's orders wait for the Balancer. It is safe for concurrent use.
type NoticeBox struct {
	wake mailbox.Mailbox[struct{}]

	mutex  sync.Mutex
	ledger *balance.Ledger
	orders map[uint32]givenOrder // by command
}

type givenOrder struct {
	balance.Order
	at time.Time
}

// NewNoticeBox returns that of an agent that starts now.
func NewNoticeBox(self table.Instance) *NoticeBox {
	return &NoticeBox{wake: mailbox.New[struct{}](), ledger: balance.NewLedger(self, stampNow()), orders: map[uint32]givenOrder{}}
}

func stampNow() balance.Stamp { return balance.Stamp(loader.Now()) }

// Receive takes in another member's notice.
func (n *NoticeBox) Receive(body []byte) error {
	notice, err := balance.DecodeNotice(body)
	if err != nil {
		return err
	}
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.ledger.Note(notice, stampNow())
	// Any other can wait, and two members that answered each other's at once would never rest.
	if slices.ContainsFunc(notice.Orders, func(order balance.Order) bool { return len(order.Close) > 0 }) {
		n.wake.Put(struct{}{})
	}
	return nil
}

// Give replaces the last order of the same command. One that wants nothing withdraws it.
func (n *NoticeBox) Give(order balance.Order) {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.orders[order.Command] = givenOrder{order, time.Now()}
	n.wake.Put(struct{}{})
}

func (n *NoticeBox) standingOrders() (orders []balance.Order) {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	maps.DeleteFunc(n.orders, func(_ uint32, order givenOrder) bool {
		return len(order.Avoid)+len(order.Close) == 0 && !order.Release || time.Since(order.at) > balance.OrderLifetime
	})
	for _, command := range slices.Sorted(maps.Keys(n.orders)) {
		orders = append(orders, n.orders[command].Order)
	}
	return orders
}

// note takes in this node's own notice, and drops those of all that are not among the members.
func (n *NoticeBox) note(own balance.Notice, members []plan.Report) {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.ledger.Note(own, own.Stamp)
	n.ledger.Retain(func(instance table.Instance) bool {
		return instance == own.Instance || slices.ContainsFunc(members, func(r plan.Report) bool { return r.Instance == instance })
	})
}

func (n *NoticeBox) notices() []balance.Notice {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	return n.ledger.Notices(stampNow())
}

func (n *NoticeBox) due() []balance.Closing {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	return n.ledger.Due(stampNow())
}
