// Package port opens the agent's ports. Any machine can flood them, and any local user can bind them
// first, so neither may exhaust the agent or keep it from starting.
package port

import (
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
)

// retryInterval is how often a port that another process has is tried again.
const retryInterval = 500 * time.Millisecond

// A binding is a socket that is bound as soon as its port is free.
type binding[S io.Closer] struct {
	bind   func() (S, error)
	closed chan struct{}

	mutex  sync.Mutex
	socket S
	bound  bool
}

// newBinding fails unless the port is free or an unprivileged user has it. What root runs there may be
// another agent, in a container with a lock of its own.
func newBinding[S io.Closer](p protocol, port uint16, bind func() (S, error)) (*binding[S], error) {
	socket, err := bind()
	if err != nil && (!errors.Is(err, syscall.EADDRINUSE) || p.servedByRoot(port)) {
		return nil, err
	}
	return &binding[S]{bind: bind, closed: make(chan struct{}), socket: socket, bound: err == nil}, nil
}

func (b *binding[S]) current() (socket S, bound bool) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.socket, b.bound
}

// Taken reports whether another process has the port.
func (b *binding[S]) Taken() bool {
	_, bound := b.current()
	return !bound
}

// await returns the socket once it is bound, or net.ErrClosed.
func (b *binding[S]) await() (S, error) {
	for {
		socket, bound := b.current()
		if bound {
			return socket, nil
		}
		select {
		case <-b.closed:
			return socket, net.ErrClosed
		case <-time.After(retryInterval):
			b.retry()
		}
	}
}

func (b *binding[S]) retry() {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if !b.bound && !b.isClosed() {
		socket, err := b.bind()
		b.socket, b.bound = socket, err == nil
	}
}

func (b *binding[S]) isClosed() bool {
	select {
	case <-b.closed:
		return true
	default:
		return false
	}
}

// Close releases the port, or ends the wait for it. A second call does nothing.
func (b *binding[S]) Close() error {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.isClosed() {
		return nil
	}
	close(b.closed)
	if !b.bound {
		return nil
	}
	return b.socket.Close()
}
