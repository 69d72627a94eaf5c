package leaselock

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

// requestTimeout limits one request where no TTL calls for less.
const requestTimeout = 10 * time.Second

// A decision looks at a Lease and returns the write to try, or else nil and the caller's answer.
type decision func(view) (*record.Write, error)

// An exchange is one caller's conversation with the server about one Lease. Everything that this package
// does to a Lease is a decision put through run.
type exchange struct {
	*target
	timeout time.Duration // for each request
	// writeCtx, if set, governs writes in place of run's context, so that one in flight can be heard out.
	writeCtx context.Context //nolint:containedctx // An exchange lives for one call.
	// onFault, if set, hears of each request that fails, unless it lost a race or was cut short.
	onFault func(error)

	// staggered has a lost race followed by a pause that grows with the server's load.
	staggered bool

	unsure bool // a write has failed in a way that may have let it land
	raced  bool // a write's condition has failed
}

func (t *target) exchange(timeout time.Duration) *exchange {
	return &exchange{target: t, timeout: timeout}
}

func (t *target) recall() view { return t.client.memory.recall(t.key) }

func (t *target) now() record.Now { return t.client.store.Now() }

// untilExpired returns how long a contender must still wait for the Lease in v.
func (t *target) untilExpired(v view) time.Duration {
	return v.UntilExpired(time.Since(v.since), t.now(), t.skew)
}

func (t *target) heldError(v view) *HeldError {
	return heldBy(t.key, v.HolderName(), t.untilExpired(v))
}

// run asks decide about v, or about a fresh read if v is unread, until a write succeeds or decide has an
// answer. It returns the last view. Lost races and passing faults are retried a bounded number of times.
func (x *exchange) run(ctx context.Context, v view, decide decision) (view, error) {
	retry := retrier{longest: x.timeout / 2, onFault: x.onFault}
	for {
		if v.source == unread {
			fresh, err := x.read(ctx, v, &retry)
			if err != nil {
				return v, err
			}
			v = fresh
		}
		w, answer := decide(v)
		if w == nil {
			if v.source != remembered {
				return v, answer
			}
			v.source = unread
			continue
		}
		if ctx.Err() != nil {
			return v, interrupted(ctx, retry.last)
		}
		sent := time.Now()
		reply, err := x.write(ctx, w)
		if err == nil {
			return reply, nil
		}
		if x.staggered {
			retry.spread = 2 * time.Since(sent)
		}
		if v, err = x.afterFailure(ctx, v, w, err, &retry); err != nil {
			return v, err
		}
	}
}

// afterFailure returns the view to decide on after w, which was built from v, failed with err.
func (x *exchange) afterFailure(ctx context.Context, v view, w *record.Write, err error, retry *retrier) (view, error) {
	fault := store.FaultOf(err)
	if fault != store.Race && fault != store.Refused {
		x.unsure = x.unsure || fault == store.Passing || fault == store.Unknown
		v = v.asHint() // Sending a conditional write again is safe, and needs no read.
		if w.Delete != nil {
			v.source = unread // Not so a delete on a fake.
		}
		return v, retry.afterFault(ctx, err)
	}
	x.raced = x.raced || fault == store.Race
	if err := retry.afterRace(ctx); err != nil {
		return v.asHint(), err
	}
	fresh, readErr := x.read(ctx, v, retry)
	switch {
	case readErr != nil:
		return v.asHint(), readErr
	case fault == store.Refused && fresh.Version() == v.Version():
		return fresh, retry.afterFault(ctx, err) // The tests would have passed, so this is a denial.
	case fresh.Exists && fresh.Version() == v.Version() && fresh.ResourceVersion == v.ResourceVersion:
		return fresh, retry.afterFault(ctx, errContended) // Reads lag behind writes.
	}
	return fresh, nil
}

// errContended ends a call that kept losing races. It is a Conflict, as any other contended write gives.
var errContended = apierrors.NewConflict(coordinationv1.Resource("leases"), "",
	errors.New("it changed between every read and write; try again"))

func (x *exchange) read(ctx context.Context, prev view, retry *retrier) (view, error) {
	r, err := fetch(ctx, x.timeout, retry, func(ctx context.Context) (record.Record, error) {
		return x.client.store.Get(ctx, x.key)
	})
	if err != nil {
		return view{}, err
	}
	return x.observe(r, prev), nil
}

// observe turns a Record that has just arrived into a view. The caller's previous view keeps the count of
// how long the Version has stood, should the Client have forgotten it.
func (t *target) observe(r record.Record, prev view) view {
	v := t.client.memory.note(r, observed)
	if !prev.since.IsZero() && prev.since.Before(v.since) && prev.Version() == v.Version() {
		v.since = prev.since
	}
	return v
}

func (x *exchange) write(ctx context.Context, w *record.Write) (view, error) {
	if x.writeCtx != nil {
		ctx = x.writeCtx
	}
	ctx, cancel := context.WithTimeout(ctx, x.timeout)
	defer cancel()
	sent := time.Now()
	r, err := x.client.store.Write(ctx, x.key, w)
	if err != nil {
		return view{}, err
	}
	v := x.client.memory.note(r, written)
	v.sent = sent
	return v, nil
}

// newNonce returns text that no other acquisition will use.
func newNonce() string {
	var b [8]byte
	_, _ = rand.Read(b[:]) // It never fails.
	return hex.EncodeToString(b[:])
}
