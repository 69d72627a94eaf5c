package sim_test

import (
	"bytes"
	"errors"
	"hash/fnv"
	"io"
	"iter"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// dice is a seeded source that goroutines can share.
type dice struct {
	mu   sync.Mutex
	rand *rand.Rand
}

func newDice(seed, stream uint64) *dice { return &dice{rand: rand.New(rand.NewPCG(seed, stream))} }

func (d *dice) uint64() uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.rand.Uint64()
}

func (d *dice) below(n int) int { return int(d.uint64()>>1) % n }

func (d *dice) oneIn(n int) bool { return d.below(n) == 0 }

// upTo is to the nanosecond, so that two things hardly ever happen at once, in an order that Go would choose.
func (d *dice) upTo(limit time.Duration) time.Duration { return time.Duration(1 + d.below(int(limit))) }

// network is what lies between one process and the store.
type network struct {
	*world
	id      uint64
	latency time.Duration // of each request and each reply
	polls   bool          // it may not watch
	onJoin  func()        // called when a join has been stored

	mu                                sync.Mutex
	cutUntil, frozenUntil, proxyUntil time.Time
}

// diceFor gives each request dice of its own, so that its fate does not depend on which goroutine came first.
func (n *network) diceFor(req *http.Request, what []byte) *dice {
	h := fnv.New64a()
	_, _ = io.WriteString(h, req.Method+req.URL.Path+req.URL.Query().Get("fieldSelector")+string(what))
	return newDice(n.seed<<16+n.id, h.Sum64()+uint64(time.Since(n.start))) //nolint:gosec // Time runs forward.
}

// cutOff loses all that the process sends, and all that it is sent.
func (n *network) cutOff(d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if until := time.Now().Add(d); until.After(n.cutUntil) {
		n.cutUntil = until
	}
}

// freeze holds all that back, and delivers it late.
func (n *network) freeze(d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.frozenUntil = time.Now().Add(d)
}

// pass waits out a freeze, and reports whether a message gets through.
func (n *network) pass(d *dice) bool {
	n.mu.Lock()
	frozen := max(time.Until(n.frozenUntil), 0)
	n.mu.Unlock()
	time.Sleep(frozen + d.upTo(5*time.Millisecond))
	return !n.isCut()
}

func (n *network) isCut() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return time.Now().Before(n.cutUntil)
}

// proxyAnswers reports whether a proxy answers in the server's place, and has it do so for d more if d is not zero.
func (n *network) proxyAnswers(d time.Duration) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if d > 0 {
		n.proxyUntil = time.Now().Add(d)
	}
	return time.Now().Before(n.proxyUntil)
}

// delayThenCut holds news back, and cuts the process off once that has arrived. If the news is a grant, its
// holder then learns nothing more, and must know by itself how much time it has.
func (n *network) delayThenCut(d *dice) {
	time.Sleep(d.upTo(maxTTL / 2))
	if d.oneIn(2) {
		n.cutOff(n.whileFaulty(maxTTL))
	}
}

func (n *network) faulty(d *dice) bool {
	faulty := !n.calm() && d.below(100) < n.faultRate
	if faulty {
		n.totals.faults.Add(1)
	}
	return faulty
}

func (n *network) carry(c testenv.Call) (*http.Response, error) {
	n.totals.requests.Add(1)
	time.Sleep(n.latency)
	defer time.Sleep(n.latency)
	d := n.diceFor(c.Req, c.Body)
	switch {
	case !n.pass(d):
		return c.Swallow()
	case n.proxyAnswers(0):
		return c.Answer(
			[]int{http.StatusNotFound, http.StatusNotFound, http.StatusConflict, http.StatusBadGateway}[d.below(4)],
			"no backend")
	case c.Verb == "watch" && n.polls:
		return c.Fail(forbidden(c.Verb))
	case n.faulty(d):
		if c.Verb == "watch" {
			return breakWatch(c, d)
		}
		return n.disturb(c, d)
	}
	resp, err := c.Send()
	time.Sleep(d.upTo(5 * time.Millisecond))
	if err == nil && resp.StatusCode == http.StatusOK && bytes.Contains(c.Body, []byte("queue-")) &&
		strings.HasSuffix(c.Req.URL.Query().Get("fieldManager"), "-queue") {
		n.onJoin()
	}
	return resp, err
}

func forbidden(verb string) *apierrors.StatusError {
	return apierrors.NewForbidden(coordinationv1.Resource("leases"), "",
		errors.New(`User "sim" cannot `+verb+` resource "leases"`))
}

func (n *network) disturb(c testenv.Call, d *dice) (*http.Response, error) {
	landLater := func() { time.AfterFunc(d.upTo(maxDelay), c.Land) }
	switch d.below(12) {
	case 0: // A slow request, which lands even if its sender has given up.
		time.Sleep(d.upTo(maxDelay))
		return c.Send()
	case 1: // A slow reply.
		defer n.delayThenCut(d)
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
		return c.Fail(apierrors.NewTooManyRequests("slow down", d.below(2)))
	case 8:
		if d.oneIn(2) {
			c.Land()
		}
		return c.Fail(apierrors.NewInternalError(errors.New("leader changed")))
	case 9, 10:
		if n.hazards.proxyAnswers && d.oneIn(4) {
			return c.Fail(forbidden(c.Verb)) // A server that has yet to load the roles.
		}
		if n.hazards.proxyAnswers {
			n.proxyAnswers(n.whileFaulty(d.upTo(500 * time.Millisecond)))
			return c.Answer(http.StatusNotFound, "no backend")
		}
	}
	if c.Verb == "get" && n.hazards.staleReads {
		c.Req = c.Req.Clone(c.Req.Context())
		c.Req.Header.Set(testenv.StaleHeader, strconv.Itoa(1+d.below(6)))
	}
	return c.Send()
}

func breakWatch(c testenv.Call, d *dice) (*http.Response, error) {
	switch d.below(3) {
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
		}{io.LimitReader(resp.Body, int64(d.below(2000))), resp.Body}
	}
	return resp, err
}

// relay delivers a watch's events late, twice, or long after newer ones.
func (n *network) relay(req *http.Request, events <-chan watch.Event, send func(watch.Event)) {
	d := n.diceFor(req, []byte("events"))
	var missed []watch.Event
	for event := range n.delayed(events) {
		if !n.pass(d) {
			missed = append(missed, event)
			continue
		}
		handOver := event.Object.(*coordinationv1.Lease).Labels["leaselock/turn"] != ""
		if n.faulty(d) && d.oneIn(3) || handOver && n.faultRate > 0 && !n.calm() && d.oneIn(4) {
			n.delayThenCut(d)
			missed = append(missed, event)
		}
		send(event)
		if len(missed) > 0 {
			time.Sleep(d.upTo(20 * time.Millisecond))
			send(missed[d.below(len(missed))])
		}
	}
}

// delayed yields each event one latency after it happened.
func (n *network) delayed(events <-chan watch.Event) iter.Seq[watch.Event] {
	type inFlight struct {
		watch.Event
		due time.Time
	}
	wire := make(chan inFlight, 256)
	go func() {
		defer close(wire)
		for event := range events {
			wire <- inFlight{event, time.Now().Add(n.latency)}
		}
	}()
	return func(yield func(watch.Event) bool) {
		for event := range wire {
			time.Sleep(time.Until(event.due))
			if !yield(event.Event) {
				return
			}
		}
	}
}
