package store

import (
	"net/http"
	"sync/atomic"
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

// clock follows the API server's clock through the Date header of its replies.
type clock struct {
	last atomic.Pointer[sample]
}

// sample says that at some moment between sent and received the server's clock showed date, plus less
// than a second.
type sample struct {
	date, sent, received time.Time
}

func (c *clock) read(local time.Time) record.Now {
	s := c.last.Load()
	wall := local.Round(0)
	if s == nil {
		return record.LocalNow(wall)
	}
	earliest := s.date.Add(local.Sub(s.received))
	latest := s.date.Add(local.Sub(s.sent) + time.Second)
	if wall.Before(earliest) || wall.After(latest) {
		return record.Now{Local: wall, Stamp: earliest, Earliest: earliest, Latest: latest, Server: true}
	}
	// The local clock agrees with the server's, and is finer.
	return record.Now{Local: wall, Stamp: wall, Earliest: earliest, Latest: wall, Server: true}
}

// dateReader is the http.RoundTripper that feeds a clock.
type dateReader struct {
	next  http.RoundTripper
	clock *clock
}

func (d dateReader) RoundTrip(req *http.Request) (*http.Response, error) {
	sent := time.Now()
	resp, err := d.next.RoundTrip(req)
	// Other errors may come from a load balancer, with a clock of its own.
	if err == nil && (resp.StatusCode < http.StatusMultipleChoices || resp.StatusCode == http.StatusNotFound) {
		if date, err := http.ParseTime(resp.Header.Get("Date")); err == nil {
			d.clock.last.Store(&sample{date: date, sent: sent, received: time.Now()})
		}
	}
	return resp, err
}

// WrappedRoundTripper lets client-go reach the transport underneath.
func (d dateReader) WrappedRoundTripper() http.RoundTripper { return d.next }
