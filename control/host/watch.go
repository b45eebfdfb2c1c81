package host

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/pulse"
)

const (
	// recheckInterval catches the changes that netlink does not tell of, such as to most sysctls.
	recheckInterval = 2 * time.Second
	// restFactor keeps a node whose pods come and go from spending its time on reading the network.
	restFactor = 10
)

// Watch calls changed with the network at once, after every change that could matter, and at
// intervals. It returns when ctx ends.
func Watch(ctx context.Context, changed func(Network, error)) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE,
		unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE)
	if err != nil {
		return fmt.Errorf("watch the network: %w", err)
	}
	defer socket.Close()

	events, failed := mailbox.New[struct{}](), make(chan error, 1)
	go func() { failed <- forwardEvents(socket, events) }()

	for {
		start := time.Now()
		changed(ReadNetwork())
		rested := time.Now().Add(min(restFactor*time.Since(start), 50*time.Millisecond))

		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return fmt.Errorf("watch the network: %w", err)
		case <-events:
			time.Sleep(time.Until(rested))
			select { // The next reading covers those that have come meanwhile.
			case <-events:
			default:
			}
		case <-pulse.After(recheckInterval):
		}
	}
}

func forwardEvents(socket *nl.NetlinkSocket, events mailbox.Mailbox[struct{}]) error {
	for {
		messages, _, err := socket.Receive()
		if errors.Is(err, unix.ENOBUFS) {
			events.Put(struct{}{}) // Some were lost.
			continue
		}
		if err != nil {
			return err
		}
		for _, message := range messages {
			if matters(message) {
				events.Put(struct{}{})
			}
		}
	}
}

// matters picks local routes and on-link subnets out of all routes. A CNI's change all the time, and lead
// to a single pod or through a gateway.
func matters(message syscall.NetlinkMessage) bool {
	if message.Header.Type != unix.RTM_NEWROUTE && message.Header.Type != unix.RTM_DELROUTE {
		return true
	}
	if len(message.Data) < unix.SizeofRtMsg {
		return false
	}
	route := nl.DeserializeRtMsg(message.Data)
	if route.Table == unix.RT_TABLE_LOCAL {
		return true
	}
	attributes, _ := nl.ParseRouteAttrAsMap(message.Data[unix.SizeofRtMsg:]) // One that is malformed names no subnet.
	_, routed := attributes[unix.RTA_GATEWAY]
	toSubnet := int(route.Dst_len) < 8*len(attributes[unix.RTA_DST].Value)
	return route.Table == unix.RT_TABLE_MAIN && route.Type == unix.RTN_UNICAST && toSubnet && !routed
}
