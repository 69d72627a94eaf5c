package sim_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"syscall"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/leaselock/leaselock/internal/testenv"
)

// dice is a seeded source that goroutines can share.
type dice struct {
	mu   sync.Mutex
	rand *rand.Rand
}

func newDice(seed, stream uint64) *dice { return &dice{rand: rand.New(rand.NewPCG(seed, stream))} }

func (d *dice) below(n int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.rand.IntN(n)
}

func (d *dice) oneIn(n int) bool { return d.below(n) == 0 }

func (d *dice) upTo(limit time.Duration) time.Duration {
	return time.Duration(1+d.below(int(limit.Microseconds()))) * time.Microsecond
}

// network is what lies between one process and the server.
type network struct {
	*world
	dice *dice

	mu       sync.Mutex
	cutUntil time.Time
}

func (n *network) cutOff(d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cutUntil = time.Now().Add(d)
}

func (n *network) isCut() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return time.Now().Before(n.cutUntil)
}

func (n *network) carry(c testenv.Call) (*http.Response, error) {
	n.totals.requests.Add(1)
	time.Sleep(n.dice.upTo(10 * time.Millisecond))
	switch {
	case n.isCut():
		return c.Swallow()
	case n.calm() || n.dice.below(100) >= n.faultRate:
		return c.Send()
	}
	n.totals.faults.Add(1)
	if c.Verb == "watch" {
		return n.breakWatch(c)
	}
	return n.disturb(c)
}

func (n *network) disturb(c testenv.Call) (*http.Response, error) {
	landLater := func() { time.AfterFunc(n.dice.upTo(maxDelay), c.Land) }
	switch n.dice.below(10) {
	case 0: // A slow request, which lands even if its sender has given up.
		time.Sleep(n.dice.upTo(maxDelay))
		return c.Send()
	case 1: // A slow reply.
		defer time.Sleep(n.dice.upTo(2 * time.Second))
		return c.Send()
	case 2:
		return c.Swallow()
	case 3:
		c.Land()
		return nil, syscall.ECONNRESET
	case 4:
		landLater()
		return nil, syscall.ECONNRESET
	case 5: // A duplicate that comes second.
		landLater()
		return c.Send()
	case 6: // A duplicate that comes first.
		c.Land()
		return c.Send()
	case 7:
		return c.Fail(apierrors.NewTooManyRequests("slow down", n.dice.below(2)))
	case 8:
		if n.dice.oneIn(2) {
			c.Land()
		}
		return c.Fail(apierrors.NewInternalError(errors.New("leader changed")))
	}
	if c.Verb == "get" {
		c.Req = c.Req.Clone(c.Req.Context())
		c.Req.Header.Set(staleHeader, strconv.Itoa(1+n.dice.below(6)))
	}
	return c.Send()
}

func (n *network) breakWatch(c testenv.Call) (*http.Response, error) {
	switch n.dice.below(3) {
	case 0:
		return c.Fail(apierrors.NewResourceExpired("too old"))
	case 1:
		return c.Swallow()
	}
	resp, err := c.Send()
	if err == nil { // It ends early, most likely within an event.
		resp.Body = struct {
			io.Reader
			io.Closer
		}{io.LimitReader(resp.Body, int64(n.dice.below(2000))), resp.Body}
	}
	return resp, err
}
