package peers

import (
	"context"
	"net"
	"net/netip"
	"testing"

	"github.com/miekg/dns"
)

// The other tests imitate the resolver's errors. This one shows that the real ones are read alike.
func TestWhichRepliesOfARealServerAreBelieved(t *testing.T) {
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	codes := map[string]int{"missing.test.": dns.RcodeNameError, "failing.test.": dns.RcodeServerFailure, "refused.test.": dns.RcodeRefused}
	go func() {
		_ = dns.ActivateAndServe(nil, socket, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			question := query.Question[0]
			response := new(dns.Msg).SetRcode(query, codes[question.Name])
			response.RecursionAvailable = true
			if question.Name == "cp.test." {
				header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
				response.Answer = []dns.RR{&dns.A{Hdr: header, A: net.IPv4(10, 0, 0, 1)}}
			}
			_ = w.WriteMsg(response)
		}))
	}()
	dial := func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", socket.LocalAddr().String())
	}
	lookup := func(ctx context.Context, network, name string, strict bool) ([]netip.Addr, error) {
		return (&net.Resolver{PreferGo: true, StrictErrors: strict, Dial: dial}).LookupNetIP(ctx, network, name)
	}

	for name, want := range map[string]struct {
		addresses int
		answered  bool
	}{
		"cp.test.": {1, true}, "empty.test.": {0, true}, "missing.test.": {0, true}, "failing.test.": {0, false}, "refused.test.": {0, false},
	} {
		if got := resolve(t.Context(), lookup, "ip4", name, true); len(got.addresses) != want.addresses || got.answered != want.answered {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}
