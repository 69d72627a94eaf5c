package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/leaselock/leaselock"
)

// What a command is told of the lock that it runs under.
const (
	envToken = "LEASELOCK_TOKEN"
	envSlot  = "LEASELOCK_SLOT"
	envHeld  = "LEASELOCK_HELD" // for an inner run: the outerHolds, as JSON
)

// An outerHold is the hold of a run that this process is inside.
//
// It names no cluster, since one cluster can have many addresses. The Lease itself shows whether it has this very
// hold, and so also whether the outer run is still going on.
type outerHold struct {
	Key      string    `json:"key"`
	Holder   string    `json:"holder"`
	Acquired time.Time `json:"acquired"`
	Slot     int       `json:"slot"`
	Limit    int       `json:"limit"`
	Token    int64     `json:"token"`
}

func outerHolds() (holds []outerHold) {
	_ = json.Unmarshal([]byte(os.Getenv(envHeld)), &holds) // Outside a run there are none.
	return holds
}

// outerHoldOn returns the hold that an outer run has on the Lease in seen.
func outerHoldOn(seen leaselock.Status) (outerHold, bool) {
	for _, outer := range outerHolds() {
		for _, s := range holdsOf(seen) {
			if outer.Key == s.Key.String() && outer.Holder == s.Holder && outer.Acquired.Equal(s.Acquired) &&
				!s.Expired {
				return outer, true
			}
		}
	}
	return outerHold{}, false
}

// ownHold describes the hold that held carries, for the runs inside it.
func ownHold(held context.Context, lock *leaselock.Lock, seen leaselock.Status) outerHold {
	own := outerHold{Key: seen.Key.String()}
	own.Token, _ = lock.Token(held)
	own.Slot, _ = lock.Slot(held)
	for _, s := range holdsOf(seen) {
		if s.Slot == own.Slot {
			own.Holder, own.Acquired, own.Limit = s.Holder, s.Acquired, s.Limit
		}
	}
	return own
}

// admits reports whether a run with this limit may re-enter h. A limit of zero is exclusive.
func (h outerHold) admits(limit int) bool { return h.Limit <= limit }

// environ returns the environment of a command that runs under h.
func (h outerHold) environ() []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == envToken || name == envSlot || name == envHeld
	})
	holds, _ := json.Marshal(append(outerHolds(), h)) // Numbers, strings and a time from JSON cannot fail to encode.
	env = append(env, fmt.Sprint(envToken, "=", h.Token), envHeld+"="+string(holds))
	if h.Limit > 0 {
		env = append(env, fmt.Sprint(envSlot, "=", h.Slot))
	}
	return env
}
