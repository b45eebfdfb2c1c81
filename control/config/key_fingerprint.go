package config

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
)

// KeyFingerprint returns six digits by which people can tell whether two nodes have the same cipher key.
func KeyFingerprint(key []byte) string {
	digest := hmac.New(sha256.New, key)
	digest.Write([]byte("xdplb key fingerprint"))
	return hex.EncodeToString(digest.Sum(nil)[:3])
}
