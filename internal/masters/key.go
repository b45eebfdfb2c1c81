package masters

import (
	"bytes"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
)

// signingPurpose is part of the wire format: workers would take a member that changed it for a stranger.
const signingPurpose = "xdplb masters key v1"

// A PublicKey tells a cluster's answers from any other's. It is no secret.
type PublicKey [ed25519.PublicKeySize]byte

// MarshalText uses hexadecimal.
func (k PublicKey) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, k[:]), nil }

// UnmarshalText is the inverse of MarshalText.
func (k *PublicKey) UnmarshalText(text []byte) error {
	if hex.DecodedLen(len(text)) != len(k) {
		return fmt.Errorf("a key has %d digits", hex.EncodedLen(len(k)))
	}
	_, err := hex.Decode(k[:], text)
	return err
}

func (k PublicKey) compare(other PublicKey) int { return bytes.Compare(k[:], other[:]) }

type signer struct {
	private      ed25519.PrivateKey
	key, alsoKey PublicKey
}

// newSigner signs under the first of a member's cipher keys, and vouches for the last.
func newSigner(cipherKeys [][]byte) signer {
	private, also := derive(cipherKeys[0]), derive(cipherKeys[len(cipherKeys)-1])
	return signer{private, PublicKey(private[ed25519.SeedSize:]), PublicKey(also[ed25519.SeedSize:])}
}

func derive(cipherKey []byte) ed25519.PrivateKey {
	seed := hmac.New(sha256.New, cipherKey)
	seed.Write([]byte(signingPurpose))
	return ed25519.NewKeyFromSeed(seed.Sum(nil))
}
