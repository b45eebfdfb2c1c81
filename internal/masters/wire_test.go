package masters

import (
	"bytes"
	"crypto/ed25519"
	"encoding/hex"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

var (
	api  = table.TCP.At(netip.MustParseAddrPort("10.0.0.10:6443"))
	dns6 = table.UDP.At(netip.MustParseAddrPort("[fd00::10]:53"))

	cipherKey = make([]byte, 32)
)

// following returns so many live masters, at the addresses after the VIP.
func following(service table.ServiceID, count int) (masters []plan.Master) {
	for address := service.VIP.Next(); len(masters) < count; address = address.Next() {
		masters = append(masters, plan.Master{Address: address, Live: true})
	}
	return masters
}

func answererOf(service table.ServiceID, masters []plan.Master) *Answerer {
	a := NewAnswerer()
	a.Set([][]byte{cipherKey}, map[table.ServiceID][]plan.Master{service: masters})
	return a
}

func TestAnAnswerArrivesAsGivenAndIsNoLongerThanItsQuestion(t *testing.T) {
	const leastPayload = 1280 - 40 - 8
	for _, service := range []table.ServiceID{api, dns6} {
		for _, count := range []int{3, maxListed, 2 * maxListed} {
			masters := following(service, count)
			masters[0].Self, masters[1].Drained, masters[1].Joining, masters[2].Idle, masters[2].Live = true, true, true, true, false
			q := question{nonce{1}, service}
			reply := answererOf(service, masters).Answer(q.encode())
			if len(reply) > len(q.encode()) || len(q.encode()) > leastPayload {
				t.Errorf("%s: %d bytes answer %d", service, len(reply), len(q.encode()))
			}
			if got, err := q.decodeAnswer(reply); err != nil || !slices.Equal(got.Masters, masters[:min(count, maxListed)]) {
				t.Errorf("%s with %d masters: %v, %v", service, count, got.Masters, err)
			}
		}
	}
}

// Workers have stored keys that were derived so.
func TestTheWireIsAsDocumented(t *testing.T) {
	q := question{nonce{1, 2, 3, 4, 5, 6, 7, 8}, api}
	reply := answererOf(api, []plan.Master{{Address: api.VIP.Next(), Self: true, Live: true}}).Answer(q.encode())
	const key = "974a35a9ccefe8248387a30cba49040ab1a1df5387a5581a4927f1dfefccc119"
	for want, got := range map[string][]byte{
		"786c620108" + "0102030405060708" + "00000000000000000000ffff0a00000a" + "192b" + "00": q.encode()[:32],
		"786c620109" + "0102030405060708" + key + key + "030a00000b":                           reply[:len(reply)-ed25519.SignatureSize],
	} {
		if hex.EncodeToString(got) != want {
			t.Errorf("got %x, want %s", got, want)
		}
	}
	if !ed25519.Verify(reply[13:45], slices.Concat(q.encode()[:32], reply[:82]), reply[82:]) {
		t.Error("the signature is not over the question and the answer")
	}
}

func TestOnlyAWholeQuestionIsAnswered(t *testing.T) {
	a, whole := answererOf(api, following(api, 3)), question{service: api}.encode()
	for size := range whole {
		if a.Answer(whole[:size]) != nil {
			t.Fatalf("%d bytes of %d are answered", size, len(whole))
		}
	}
	if a.Answer(append(a.Answer(whole), make([]byte, maxDatagram)...)) != nil {
		t.Error("an answer is answered, so two members could be set upon each other")
	}
	if NewAnswerer().Answer(whole) != nil {
		t.Error("a member answers before its first step")
	}
}

func TestAnswersAreLimitedInRateAndAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, datagram, answered := answererOf(api, following(api, 3)), question{service: api}.encode(), 0
		for range 2 * answerBurst {
			if a.Answer(datagram) != nil {
				answered++
			}
		}
		if answered != answerBurst {
			t.Errorf("%d questions at once are answered", answered)
		}
		time.Sleep(time.Second)
		if a.Answer(datagram) == nil {
			t.Error("the limit outlasts the flood")
		}
		time.Sleep(viewLifetime)
		if a.Answer(datagram) != nil {
			t.Error("a member whose loop has stopped goes on answering")
		}
	})
}

func TestAChangedOrReplayedAnswerIsRefused(t *testing.T) {
	q := question{nonce{1}, api}
	reply := answererOf(api, following(api, 3)).Answer(q.encode())
	for i := range reply {
		changed := bytes.Clone(reply)
		changed[i] ^= 1
		for _, datagram := range [][]byte{changed, reply[:i]} {
			if _, err := q.decodeAnswer(datagram); err == nil {
				t.Fatalf("damage at byte %d goes unnoticed", i)
			}
		}
	}
	for _, other := range []question{{nonce{2}, api}, {q.nonce, table.UDP.At(api.AddrPort())}} {
		if _, err := other.decodeAnswer(reply); err == nil {
			t.Errorf("it passes for the answer to %v", other)
		}
	}
}

func TestAListWithAnAddressThatNoMasterHasIsRefused(t *testing.T) {
	for service, addresses := range map[table.ServiceID][]string{
		api:  {"0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255", "10.0.0.10", "10.0.0.11"},
		dns6: {"::", "::1", "fe80::1", "ff02::1", "::ffff:10.0.0.11"},
	} {
		for _, address := range addresses {
			q, masters := question{service: service}, append(following(service, 1), plan.Master{Address: netip.MustParseAddr(address)})
			if _, err := q.decodeAnswer(answererOf(service, masters).Answer(q.encode())); !errors.Is(err, errMalformed) {
				t.Errorf("%s: %v", address, err)
			}
		}
	}
}

func FuzzQuestion(f *testing.F) {
	f.Add(question{service: api}.encode())
	f.Add(question{service: dns6}.encode())
	by, masters := newSigner([][]byte{cipherKey}), map[table.ServiceID][]plan.Master{api: following(api, 99), dns6: following(dns6, 99)}
	f.Fuzz(func(t *testing.T, datagram []byte) {
		if q, ok := decodeQuestion(datagram); ok && len(q.answer(by, masters[q.service])) > len(datagram) {
			t.Error("the answer is longer")
		}
	})
}

// FuzzAnswer signs its input too, as any machine that is asked can.
func FuzzAnswer(f *testing.F) {
	f.Add([]byte{3, 10, 0, 0, 11, 6, 10, 0, 0, 12}, false)
	f.Add(append([]byte{3}, dns6.VIP.Next().AsSlice()...), true)
	by := newSigner([][]byte{cipherKey})
	f.Fuzz(func(t *testing.T, list []byte, overIPv6 bool) {
		q := question{service: api}
		if overIPv6 {
			q.service = dns6
		}
		_, _ = nonceOf(list)
		_, _ = q.decodeAnswer(list)

		signed := slices.Concat(q.answer(by, nil)[:answerOverhead-ed25519.SignatureSize], list)
		answer, err := q.decodeAnswer(append(signed, ed25519.Sign(by.private, append(q.unpadded(), signed...))...))
		record := Record{Keys: []PublicKey{answer.Key}}
		for _, m := range answer.Masters {
			record.Masters = append(record.Masters, m.Address)
		}
		if err == nil && (len(answer.Masters) > maxListed || !record.suits(q.service)) {
			t.Errorf("took %v", answer.Masters)
		}
	})
}

func BenchmarkAnswer(b *testing.B) {
	q, by, masters := question{service: api}, newSigner([][]byte{cipherKey}), following(api, 3)
	for b.Loop() {
		q.answer(by, masters)
	}
}
