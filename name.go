package leaselock

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"strings"
)

const (
	nameHashBytes = 16
	nameReadable  = 30 // With a dash and the hash, 63 characters: the name also fits a label value.
)

// SafeName turns any text into a valid Lease name: a readable start, then a 128-bit hash of all the parts.
// Different parts give different names, even ("a", "b") and ("a-b"), or "A" and "a". The name has at most
// 63 characters, and is the same in every version of this package.
func SafeName(parts ...string) string {
	var exact []byte
	for _, part := range parts {
		exact = append(binary.BigEndian.AppendUint64(exact, uint64(len(part))), part...)
	}
	sum := sha256.Sum256(exact)

	// Only ASCII is folded, so that no change to Unicode's tables can change a name.
	words := strings.Fields(strings.Map(func(r rune) rune {
		switch {
		case 'a' <= r && r <= 'z', '0' <= r && r <= '9':
			return r
		case 'A' <= r && r <= 'Z':
			return r - 'A' + 'a'
		}
		return ' '
	}, strings.Join(parts, " ")))
	readable := strings.Join(words, "-")
	readable = strings.TrimSuffix(readable[:min(len(readable), nameReadable)], "-")

	return strings.TrimPrefix(readable+"-"+hex.EncodeToString(sum[:nameHashBytes]), "-")
}
