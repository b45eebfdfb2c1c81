// Package sockdiag speaks sock_diag, the protocol by which the kernel lists and aborts sockets.
package sockdiag

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"

	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// A Namespace is a way to ask one network namespace. The zero value asks the caller's about TCP.
type Namespace struct {
	sockets map[int]*nl.SocketHandle
	udp     bool
}

// UDP returns a way to ask the same namespace about UDP. Such a socket is ESTABLISHED if connected, and otherwise CLOSE.
func (n Namespace) UDP() Namespace { return Namespace{n.sockets, true} }

// Open returns the namespace that is mounted at path, or fs.ErrNotExist. The caller must close it.
func Open(path string) (Namespace, error) {
	handle, err := netns.GetFromPath(path)
	if err != nil {
		return Namespace{}, err
	}
	defer handle.Close()

	// A runtime makes an empty file and then mounts the namespace on it, and may leave the file behind.
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(int(handle), &filesystem); err == nil && filesystem.Type != unix.NSFS_MAGIC {
		return Namespace{}, fs.ErrNotExist
	}
	socket, err := nl.GetNetlinkSocketAt(handle, netns.None(), unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return Namespace{}, err
	}
	return Namespace{sockets: map[int]*nl.SocketHandle{unix.NETLINK_SOCK_DIAG: {Socket: socket}}}, nil
}

// Close undoes Open.
func (n Namespace) Close() {
	for _, handle := range n.sockets {
		handle.Close()
	}
}

func (n Namespace) request(command, flags int, family, extensions uint8, wanted States, id []byte) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(command, flags)
	request.Sockets = n.sockets
	protocol := uint8(unix.IPPROTO_TCP)
	if n.udp {
		protocol = unix.IPPROTO_UDP
	}
	header := binary.NativeEndian.AppendUint32([]byte{family, protocol, extensions, 0}, uint32(wanted))
	request.AddRawData(append(header, id...))
	return request
}

// Dump visits the sockets of both families, since an IPv6 socket may carry IPv4.
func (n Namespace) Dump(wanted States, visit func(Socket), options ...Option) error {
	return n.dump(0, wanted, visit, options)
}

// DumpWithInfo is Dump for a visitor that needs Socket.Quiet.
func (n Namespace) DumpWithInfo(wanted States, visit func(Socket), options ...Option) error {
	return n.dump(1<<(attributeInfo-1), wanted, visit, options)
}

func (n Namespace) dump(extensions uint8, wanted States, visit func(Socket), options []Option) error {
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		request := n.request(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, family, extensions, wanted, make([]byte, idSize))
		for _, option := range options {
			request.AddRawData(option)
		}
		err := request.ExecuteIter(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY, func(message []byte) bool {
			if len(message) >= messageSize {
				visit(message)
			}
			return true
		})
		if errors.Is(err, unix.ENOENT) && n.udp {
			return errors.New("this kernel can't list UDP sockets: load its udp_diag module (CONFIG_INET_UDP_DIAG)")
		}
		if errors.Is(err, unix.ENOENT) {
			return errors.New("this kernel can't list TCP sockets: load its tcp_diag module (CONFIG_INET_TCP_DIAG)")
		}
		if err != nil {
			return fmt.Errorf("list sockets: %w", err)
		}
	}
	return nil
}

// Destroy aborts a socket. Its ID includes its cookie, so a newer socket with the same ports is safe.
func (n Namespace) Destroy(s Socket) error {
	_, err := n.request(nl.SOCK_DESTROY, unix.NLM_F_ACK, s.family(), 0, SetOf(s.State()), s.id()).Execute(unix.NETLINK_SOCK_DIAG, 0)
	return err
}

// CanDestroy reports whether the kernel can abort sockets. It names one on port 0, which can't exist.
func CanDestroy() (bool, error) {
	nobody := Socket{0: unix.AF_INET, messageSize - 1: 0}
	switch err := (Namespace{}).Destroy(nobody); {
	case errors.Is(err, unix.ENOENT):
		return true, nil
	case err == nil, errors.Is(err, unix.EOPNOTSUPP):
		return false, nil
	default:
		return false, fmt.Errorf("ask the kernel to close a socket: %w", err)
	}
}
