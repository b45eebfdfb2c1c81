package tunnel

import (
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"math/bits"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// keyPurpose is part of the wire format.
const keyPurpose = "xdplb tunnel key v1"

// Keys derives a table's keys from those of config.ReadKeys. The table is pinned, and does not give those away.
func Keys(cipherKeys [][]byte) (keys [2]table.TunnelKey) {
	for i, secret := range cipherKeys[:min(len(cipherKeys), len(keys))] {
		// Neither call fails for these fixed sizes.
		material, _ := hkdf.Expand(sha256.New, secret, keyPurpose, binary.Size(keys[i]))
		_, _ = binary.Decode(material, binary.LittleEndian, &keys[i])
		keys[i].Mixing[0] |= 1 // Zero would mean no key.
	}
	return keys
}

// tag is tag_of in bpf/tag.h.
func (e Envelope) tag(key table.TunnelKey, header, inner []byte) uint64 {
	const padsStamp, padsKind, padsPorts, padsInner, padsOuter = 0, 2, 4, 6, 14

	innerVersion, outerVersion := inner[0]>>4, byte(6)
	if e.To.Is4() {
		outerVersion = 4
	}
	ttlAndProtocol, addresses, ports := inner[6:8], inner[8:40], inner[40:]
	if innerVersion == 4 {
		ttlAndProtocol, addresses, ports = inner[8:10], inner[12:20], inner[20:]
	}
	return hide(key, sumPairs(key.Pads[padsStamp:], header[senderOffset:tagOffset])+
		sumPairs(key.Pads[padsKind:], header[kindOffset:senderOffset], ttlAndProtocol, []byte{innerVersion, outerVersion})+
		sumPairs(key.Pads[padsPorts:], ports[:4], make([]byte, 4))+
		sumPairs(key.Pads[padsInner:], addresses)+
		sumPairs(key.Pads[padsOuter:], e.From.AsSlice(), e.To.AsSlice()))
}

// sumPairs is the hash NH over the parts in a row.
func sumPairs(pads []uint32, parts ...[]byte) (sum uint64) {
	for pair := range slices.Chunk(slices.Concat(parts...), 8) {
		sum += uint64(binary.LittleEndian.Uint32(pair)+pads[0]) * uint64(binary.LittleEndian.Uint32(pair[4:])+pads[1])
		pads = pads[2:]
	}
	return sum
}

// hide is SipHash-1-3 of one word, without the block that would give its length.
func hide(key table.TunnelKey, word uint64) uint64 {
	v := [4]uint64{
		key.Mixing[0] ^ 0x736f6d6570736575, key.Mixing[1] ^ 0x646f72616e646f6d,
		key.Mixing[0] ^ 0x6c7967656e657261, key.Mixing[1] ^ 0x7465646279746573 ^ word,
	}
	sipRound(&v)
	v[0] ^= word
	v[2] ^= 0xff
	for range 3 {
		sipRound(&v)
	}
	return v[0] ^ v[1] ^ v[2] ^ v[3]
}

func sipRound(v *[4]uint64) {
	v[0] += v[1]
	v[2] += v[3]
	v[1] = bits.RotateLeft64(v[1], 13) ^ v[0]
	v[3] = bits.RotateLeft64(v[3], 16) ^ v[2]
	v[0] = bits.RotateLeft64(v[0], 32) + v[3]
	v[2] += v[1]
	v[1] = bits.RotateLeft64(v[1], 17) ^ v[2]
	v[3] = bits.RotateLeft64(v[3], 21) ^ v[0]
	v[2] = bits.RotateLeft64(v[2], 32)
}
