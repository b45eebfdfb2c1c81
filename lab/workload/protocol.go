package workload

import (
	"fmt"
	"regexp"
)

// The plain protocol is made of lines, and the client speaks first.
const (
	// verbHello is answered with "NAME CLIENT-ADDRESS".
	verbHello = "hello"
	// verbPing is echoed, with whatever follows it.
	verbPing = "ping"
	// verbBulk, followed by a number, is answered with that many bytes.
	verbBulk = "bulk"
	// verbUpload, followed by a number and then that many bytes, is answered with a ping.
	verbUpload = "upload"
	// verbClose makes the backend close the connection.
	verbClose = "close"

	// maxLine also sizes each connection's buffer, of which there can be very many.
	maxLine = 256

	// tlsHandshake is the first byte of every TLS connection, and of no verb.
	tlsHandshake = 0x16
)

var validBackendName = regexp.MustCompile(`^[!-~]{1,100}$`)

func checkBackendName(name string) error {
	if !validBackendName.MatchString(name) {
		return fmt.Errorf("backend name %q: use 1 to 100 printable ASCII characters and no space", name)
	}
	return nil
}
