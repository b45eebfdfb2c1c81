package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/xdplb/xdplb/loader/table"
)

const (
	portRangePath     = "/proc/sys/net/ipv4/ip_local_port_range"
	reservedPortsPath = "/proc/sys/net/ipv4/ip_local_reserved_ports"
	// formerlyReservedPath has what that sysctl was before xdplb added to it. Both last until a reboot.
	formerlyReservedPath = RunDirectory + "/reserved-ports"

	// minNATPorts is the fewest that NAT makes do with, before it takes some of the host's.
	minNATPorts = 1024
)

// borrowedPorts are those that NAT takes from a host that leaves it too few. By default Linux picks none of them,
// so the host still has more than it would by default, and the flows on them are safe if its range is widened later.
var borrowedPorts = portSpan{first: table.FirstNATPort, last: 32767}

// NATPorts returns the source ports that the host does not pick for its own connections. If it picks from
// nearly all, they include those that ReserveNATPorts keeps it from.
func NATPorts() (table.NATPorts, error) {
	ports, _, err := divideSourcePorts()
	return ports, err
}

func divideSourcePorts() (ports table.NATPorts, borrows bool, err error) {
	text, err := os.ReadFile(portRangePath)
	if err == nil {
		_, err = fmt.Sscan(string(text), &ports.HostFirst, &ports.HostLast)
	}
	if err != nil {
		return table.AllNATPorts, false, fmt.Errorf("NAT's connections may collide with the host's own, whose ports are unknown: %w", err)
	}
	borrows = ports.Count() < minNATPorts
	if borrows {
		ports.HostFirst = borrowedPorts.last + 1
	}
	return ports, borrows, nil
}

// ReserveNATPorts keeps the host from picking any of NATPorts. A backend can't tell a flow from a connection of the
// host's that has the same port, so a flood, which takes every port that NAT has, would leave the host none.
// It changes nothing where the host's range leaves NAT enough, and is harmless to repeat.
func ReserveNATPorts() error {
	_, borrows, err := divideSourcePorts()
	if err != nil {
		return err
	}
	if !borrows {
		return ReleaseNATPorts()
	}
	if err := reserveBorrowedPorts(); err != nil {
		return fmt.Errorf("NAT's connections may collide with the host's own: narrow net.ipv4.ip_local_port_range, or give xdplb a writable /proc/sys: %w", err)
	}
	return nil
}

func reserveBorrowedPorts() error {
	reserved, err := readPortSet(reservedPortsPath)
	if err != nil {
		return err
	}
	wanted := reserved.with(borrowedPorts)
	if wanted == reserved {
		return nil
	}
	// Some are missing, so this value is not xdplb's. It replaces any earlier record, as it replaced the value.
	if err := reserved.write(formerlyReservedPath); err != nil {
		return err
	}
	return wanted.write(reservedPortsPath)
}

// ReleaseNATPorts undoes ReserveNATPorts, and keeps the ports that others have reserved.
func ReleaseNATPorts() error {
	former, err := readPortSet(formerlyReservedPath)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = restoreBorrowedPorts(former)
	}
	if err != nil {
		return fmt.Errorf("restore net.ipv4.ip_local_reserved_ports: %w", err)
	}
	return os.Remove(formerlyReservedPath)
}

func restoreBorrowedPorts(former portSet) error {
	reserved, err := readPortSet(reservedPortsPath)
	if err != nil {
		return err
	}
	if replacedSince := reserved != reserved.with(borrowedPorts); replacedSince {
		return nil
	}
	copy(reserved.within(borrowedPorts), former.within(borrowedPorts))
	return reserved.write(reservedPortsPath)
}
