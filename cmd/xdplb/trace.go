package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/control/trace"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

func newTraceCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace CLIENT[:PORT] [VIP:PORT[/udp]]",
		Short: "Show where this node would send a client's packets",
		Long: `Show which backends this node would offer a connection's SYN and its later packets to, and in what order,
or the same for a UDP flow's datagrams.

The answer comes from running the real program by the live table. No packet is sent, and no counter
or NAT flow changes. Without a port, the client gets a random one. No agent is needed.`,
		Example: "  xdplb trace 10.0.0.100:40312\n  xdplb trace '[fd00::100]:40312' '[fd00::10]:6443'\n  xdplb trace 10.0.0.100:40312 10.0.0.10:53/udp",
		Args:    cobra.RangeArgs(1, 2),
	}
	format := bindOutput(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		client, service, err := parseTraceArgs(args)
		if err != nil {
			return err
		}
		dataplane, err := loader.Open(loader.DefaultPins)
		if err != nil {
			return err
		}
		defer dataplane.Close()

		result, err := trace.Follow(dataplane, client, service)
		if err != nil {
			return err
		}
		return render(proc.stdout, *format, result, writeTrace)
	}
	return cmd
}

func parseTraceArgs(args []string) (client netip.AddrPort, service table.ServiceID, err error) {
	const firstEphemeral, ephemeralPorts = 32768, 28232

	if address, err := netip.ParseAddr(args[0]); err == nil {
		client = netip.AddrPortFrom(address, firstEphemeral+rand.N[uint16](ephemeralPorts))
	} else if client, err = netip.ParseAddrPort(args[0]); err != nil {
		return client, service, fmt.Errorf("the client \"%s\" is no address: write 10.0.0.100, 10.0.0.100:40312 or [fd00::100]:40312", printable.Line(args[0], 64))
	}
	if len(args) > 1 {
		if service.UnmarshalText([]byte(args[1])) != nil {
			return client, service, fmt.Errorf("the service \"%s\" is no VIP and port: write 10.0.0.10:6443, [fd00::10]:6443 or 10.0.0.10:53/udp", printable.Line(args[1], 64))
		}
	}
	return netip.AddrPortFrom(client.Addr().Unmap().WithZone(""), client.Port()), service, nil
}

func writeTrace(w io.Writer, t trace.Trace) error {
	fmt.Fprintf(w, "%s to %s is in slot (hash bucket) %d.\n", t.Client, t.Protocol.At(t.Service), t.Slot)
	if !t.Holder {
		fmt.Fprintln(w, "This node does not hold the VIP, so the packets may reach another, which goes by its own table.")
	}
	var row []string
	for _, backend := range t.Row {
		row = append(row, fmt.Sprintf("%s (%s%s)", backend.Member, mapChoice(backend.Self, "this node, ", ""), backend.State))
	}
	fmt.Fprintln(w, "Backends, in order:", listOrNone(row))

	if t.Protocol == table.UDP {
		writeWalk(w, "A datagram", t.Later, "refused")
		fmt.Fprintln(w, "\nIn the first pass a backend takes only a flow that it has. In the second it takes any, if it listens.")
		return nil
	}
	writeWalk(w, "A SYN", t.SYN, "refused")
	writeWalk(w, "A later packet", t.Later, "answered with a reset")
	fmt.Fprintln(w, "\nThe second pass settles for less: a backend that is not Ready, or a connection in TIME_WAIT.")
	return nil
}

func writeWalk(w io.Writer, packet string, walk trace.Walk, refusal string) {
	var steps []string
	for _, try := range walk.Tries {
		steps = append(steps, fmt.Sprintf("is offered to %s (%s%s)%s", try.Member, mapChoice(try.Tunnel, "by tunnel, through ", ""), try.MAC,
			mapChoice(try.SecondPass, ", in the second pass", "")+mapChoice(try.Hinted, ", where it was last found", "")))
	}
	switch walk.End {
	case trace.Taken:
		steps = append(steps, "is taken by this node")
	case trace.Translated:
		steps = append(steps, fmt.Sprintf("goes to %s by NAT", walk.NATBackend))
	case trace.Refused:
		steps = append(steps, "is "+refusal)
	case trace.Dropped:
		steps = append(steps, "is dropped, for the client to send again")
	}
	if walk.PassedOver > 0 {
		packet += fmt.Sprintf(", which skips the first %d Ready backends for having more than their share,", walk.PassedOver)
	}
	fmt.Fprintf(w, "\n%s\n  %s\n", packet, strings.Join(steps, "\n  if sent back, it "))
}
