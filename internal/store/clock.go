package store

import (
	"sync/atomic"
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	// sampleLife is how long the server's own word on the time is believed over other clocks.
	sampleLife = 10 * time.Minute
	// tolerance is how far two healthy clocks may differ, and still count as agreeing.
	tolerance = 500 * time.Millisecond
)

// clock sets the local clock beside two others. The time in managedFields is the API server's own word. The
// Date header comes with every reply, but a proxy may have written it.
type clock struct {
	server, date atomic.Pointer[sample]
}

// sample says that at some moment between sent and received a clock showed this time, plus less than a second.
type sample struct {
	shown, sent, received time.Time
}

// bounds returns what the sampled clock can show at the local time given, and whether that agrees.
func (s *sample) bounds(local time.Time) (earliest, latest time.Time, agrees bool) {
	earliest, latest = s.shown.Add(local.Sub(s.received)), s.shown.Add(local.Sub(s.sent)+time.Second)
	return earliest, latest, earliest.Sub(local) <= tolerance && local.Sub(latest) <= tolerance
}

func (c *clock) read(local time.Time) record.Now {
	return reckon(local, c.server.Load(), c.date.Load())
}

// reckon never lets one clock alone make a hold look older than it is: Earliest is behind the local clock
// and the second one both.
func reckon(local time.Time, server, date *sample) record.Now {
	now := record.LocalNow(local)
	if server != nil && local.Sub(server.received) > sampleLife {
		server = nil
	}
	second := server
	if second == nil {
		second = date
	}
	if second == nil {
		return now
	}
	earliest, latest, agrees := second.bounds(local)
	now.Checked, now.Disputed = agrees || server != nil, !agrees && server == nil
	if earliest.Before(now.Earliest) {
		now.Earliest = earliest
	}
	if !agrees {
		now.Stamp, now.Latest = earliest, latest
	}
	return now
}
