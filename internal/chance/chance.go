// Package chance is the library's one source of randomness. It travels in the context, so that the
// simulation can seed it and replay a schedule.
package chance

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"
)

// A Source returns uniformly random numbers, and is safe for concurrent use.
type Source func() uint64

type contextKey struct{}

// With returns a context whose calls draw from s.
func With(ctx context.Context, s Source) context.Context {
	return context.WithValue(ctx, contextKey{}, s)
}

// From returns ctx's Source. The default is the runtime's ChaCha8, which the operating system seeds.
func From(ctx context.Context) Source {
	if s, ok := ctx.Value(contextKey{}).(Source); ok {
		return s
	}
	return rand.Uint64
}

// Nonce returns 16 hex digits that no other acquisition will use.
func (s Source) Nonce() string { return fmt.Sprintf("%016x", s()) }

// Int returns a number that is not negative.
func (s Source) Int() int { return int(s() >> 33) }

// UpTo returns a duration from zero to d.
func (s Source) UpTo(d time.Duration) time.Duration {
	return time.Duration(s()>>1) % (max(d, 0) + 1)
}

// Jitter returns a duration between 3/4 and 5/4 of d.
func (s Source) Jitter(d time.Duration) time.Duration { return d - d/4 + s.UpTo(d/2) }
