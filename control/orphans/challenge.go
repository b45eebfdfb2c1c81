package orphans

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/internal/netfilter"
)

// roundGaps come before each round of challenges. The holder may see the death a little later than this
// node, and Linux answers only one challenge on a socket in 500 ms. Thousands of resets at once overflow
// queues, and nothing says which were lost, so the rounds go on for a while.
var roundGaps = [...]time.Duration{
	80 * time.Millisecond, 550 * time.Millisecond, 550 * time.Millisecond, time.Second, 2 * time.Second, 4 * time.Second,
}

const (
	// Each challenge draws several packets, and those of a batch must fit in a ring of 256.
	batchSize     = 32
	batchInterval = time.Millisecond
)

// Challenge has the clients of connections that have lost their backend send an ACK, which draws a reset.
// It returns their number once done, which takes several seconds, and an error if no round could be sent.
func Challenge(ctx context.Context, list *cluster.ConnectionList) (int, error) {
	return challenge(ctx, list, toClient)
}

// ChallengeAcrossFilter is Challenge for where a stateful filter drops a SYN+ACK of a connection that it has not seen.
// Each is followed by a keepalive, from which such a filter picks the connection up.
func ChallengeAcrossFilter(ctx context.Context, list *cluster.ConnectionList) (int, error) {
	return challenge(ctx, list, toClient, keepaliveToClient)
}

func challenge(ctx context.Context, list *cluster.ConnectionList, forms ...form) (int, error) {
	if list.Len() == 0 {
		return 0, nil
	}
	var err error
	lastRound, sent := time.Now(), false
	for _, gap := range roundGaps {
		if !sleep(ctx, gap-time.Since(lastRound)) {
			return 0, ctx.Err()
		}
		lastRound = time.Now()
		err = sendChallenges(ctx, list, forms...)
		sent = sent || err == nil
	}
	if sent {
		return list.Len(), nil
	}
	return list.Len(), err
}

// A form makes the challenge for one of a list's connections, or nil, and says which address gets it.
type form func(list *cluster.ConnectionList, i int) (to netip.Addr, packet []byte)

// synACK needs no sequence numbers: an established socket answers it, and conntrack lets it by.
func synACK(from, to netip.AddrPort) (netip.Addr, []byte) {
	return to.Addr(), frame.TCP(from, to, frame.SYN|frame.ACK, frame.DefaultTTL, nil)
}

func toClient(list *cluster.ConnectionList, i int) (netip.Addr, []byte) { return synACK(list.At(i)) }

func keepaliveToClient(list *cluster.ConnectionList, i int) (netip.Addr, []byte) {
	service, client := list.At(i)
	if i >= len(list.Positions) {
		return client.Addr(), nil
	}
	return client.Addr(), frame.Keepalive(service, client, list.Positions[i].Backend, list.Positions[i].Client)
}

// sendChallenges sends one for each connection, and returns an error only if none could be sent.
func sendChallenges(ctx context.Context, list *cluster.ConnectionList, forms ...form) error {
	if list.Len() == 0 {
		return nil
	}
	family := unix.AF_INET6
	if list.VIP.Is4() {
		family = unix.AF_INET
	}
	socket, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return fmt.Errorf("open a raw socket: %w", err)
	}
	defer unix.Close(socket)
	// Conntrack calls a challenge invalid, and many firewalls drop those. xdplb's own rules know it by this.
	if err := unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_PRIORITY, int(netfilter.ChallengePriority)); err != nil {
		return fmt.Errorf("set the raw socket's priority: %w", err)
	}
	// Packets for clients that have vanished too wait in the buffer while the kernel looks for them.
	_ = unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 8<<20)

	// A pause after each batch would add a busy node's wait for a CPU every time.
	pace := time.NewTicker(batchInterval)
	defer pace.Stop()

	// The other store starts elsewhere, so that between them they are through sooner.
	first, sent := rand.IntN(list.Len()), false
	for i := range list.Len() {
		if i%batchSize == batchSize-1 {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-pace.C:
			}
		}
		for _, form := range forms {
			if to, packet := form(list, (first+i)%list.Len()); packet != nil {
				err = unix.Sendto(socket, packet, 0, socketAddress(to))
				sent = sent || err == nil
			}
		}
	}
	if sent {
		return nil
	}
	return fmt.Errorf("nothing could be sent: %w", err)
}

func socketAddress(address netip.Addr) unix.Sockaddr {
	if address.Is4() {
		return &unix.SockaddrInet4{Addr: address.As4()}
	}
	return &unix.SockaddrInet6{Addr: address.As16()}
}

func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
