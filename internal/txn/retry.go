package txn

import (
	"context"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/store"
)

const (
	// RequestTimeout limits one request where no TTL calls for less.
	RequestTimeout = 10 * time.Second

	maxFaults    = 6 // retries after transient faults, over about 1.5 s
	firstBackoff = 25 * time.Millisecond
	maxBackoff   = 800 * time.Millisecond
	maxRaces     = 64 // retries after lost races, each of which someone else won
	raceBackoff  = 2 * time.Millisecond
	maxStagger   = 250 * time.Millisecond // so that nobody sleeps for long beside a free Lease

	// doubtTime is how long a denial is doubted, if the same request has worked before.
	doubtTime  = 3 * time.Second
	doubtPause = 200 * time.Millisecond
)

// A Policy says how hard one Run tries.
type Policy struct {
	// Timeout limits each request. Once faults have gone on for that long, the Run gives up.
	Timeout time.Duration
	// Persistent has transient faults retried until the context ends.
	Persistent bool
	// Hedge, if set, returns how long to wait for an answer before the same request is sent again, on a new
	// connection. It still waits for the earlier one. No pause between retries is more than half as long.
	Hedge func() time.Duration
	// Linger is how long the reply to a pending write is waited for after the context has ended.
	Linger time.Duration
	// Stagger has a lost race followed by a random pause of about the time that it took, to spread out a crowd.
	Stagger bool
	// Urgent means that a hold is at stake, so a server's Retry-After is heeded only as far as there is time.
	Urgent bool
	// OnFault, if set, hears of each request that fails, unless it lost a race or was cut short.
	OnFault func(error)
}

// Brief is the Policy of a call that does not wait. It fails within about 10 s if the server hangs.
func Brief() Policy {
	return Policy{Timeout: RequestTimeout, Hedge: func() time.Duration { return RequestTimeout * 3 / 5 }}
}

// TimeoutWithin returns the limit on one request for a caller that has d, such as a hold's validity.
func TimeoutWithin(d time.Duration) time.Duration { return min(max(d, time.Second), RequestTimeout) }

// A retrier paces and bounds the retries of one Run. Its after methods return nil if the Run should go on.
type retrier struct {
	Policy
	store     *store.Store
	namespace string
	chance    chance.Source

	faults, races, doubts int
	sent                  time.Time // of the last request
	firstFault, doubted   time.Time // since when requests have failed, and been denied
	last                  error     // the last fault
}

func newRetrier(ctx context.Context, p Policy, s *store.Store, namespace string) *retrier {
	return &retrier{Policy: p, store: s, namespace: namespace, chance: chance.From(ctx)}
}

func (r *retrier) afterFault(ctx context.Context, err error) error {
	if ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, context.Canceled)) {
		return Interrupted(ctx, r.last) // The request was only cut short: the fault before it says more.
	}
	r.last = err
	if r.OnFault != nil {
		r.OnFault(err)
	}
	if store.FaultOf(err) == store.Denied {
		return r.afterDenial(ctx, err)
	}
	r.faults++
	if r.faults == 1 {
		r.firstFault = r.sent
	}
	spent := r.faults > maxFaults || time.Since(r.firstFault) >= r.Timeout
	retry := Transient(err) && (r.Persistent || !spent) || store.FaultOf(err) == store.Unknown && !spent
	if !retry {
		return err
	}
	pause := r.chance.Jitter(min(firstBackoff<<min(r.faults-1, maxFaults), maxBackoff))
	delay := store.RetryAfter(err)
	if delay == 0 || r.Urgent {
		return r.pause(ctx, pause+delay)
	}
	if time.Since(r.firstFault)+delay >= r.Timeout {
		return err // The server has asked for more time than this Run has.
	}
	if !Sleep(ctx, pause+delay) {
		return Interrupted(ctx, err)
	}
	return nil
}

func (r *retrier) afterDenial(ctx context.Context, err error) error {
	if !r.store.HasWorked(r.namespace, err) {
		return err
	}
	r.doubts++
	if r.doubted.IsZero() {
		r.doubted = time.Now()
	}
	if time.Since(r.doubted) >= doubtTime {
		r.store.Believe(r.namespace, err)
		return err
	}
	return r.pause(ctx, r.chance.Jitter(doubtPause))
}

func (r *retrier) afterRace(ctx context.Context) error {
	r.races++
	if r.races > maxRaces {
		return errContended
	}
	pause := r.chance.Jitter(time.Duration(r.races-1) * raceBackoff)
	if r.Stagger {
		pause += r.chance.UpTo(min(2*time.Since(r.sent), maxStagger))
	}
	return r.pause(ctx, pause)
}

func (r *retrier) pause(ctx context.Context, d time.Duration) error {
	d = min(d, r.Timeout/2)
	if r.Hedge != nil {
		d = min(d, r.Hedge()/2)
	}
	if !Sleep(ctx, d) {
		return Interrupted(ctx, r.last)
	}
	return nil
}

// linger returns a context that ends r.Linger after ctx does.
func (r *retrier) linger(ctx context.Context) (context.Context, func()) {
	if r.Linger == 0 {
		return ctx, func() {}
	}
	later, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		Sleep(later, r.Linger)
		cancel()
	})
	return later, func() {
		stop()
		cancel()
	}
}

// attempt makes one request, and sends it again for as long as it goes unanswered, if the Policy hedges. It
// returns the first answer, and whether more than one was sent.
func attempt[T any](
	ctx context.Context, r *retrier, send func(context.Context) (T, error),
) (_ T, hedged bool, _ error) {
	type answer struct {
		value T
		err   error
	}
	limited, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	r.sent = time.Now()
	defer func() {
		if limited.Err() != nil && ctx.Err() == nil {
			r.store.Suspect(r.sent)
		}
	}()
	if r.Hedge == nil {
		value, err := send(limited)
		return value, false, err
	}
	answers, returned := make(chan answer), make(chan struct{})
	defer close(returned)
	for pending := 0; ; hedged = true {
		sent := time.Now()
		pending++
		go func() {
			value, err := send(limited)
			select {
			case answers <- answer{value, err}:
			case <-returned:
			}
		}()
		for silence := time.After(r.Hedge()); silence != nil; {
			select {
			case a := <-answers:
				// One connection's failure says nothing of a request that another may still carry.
				pending--
				if pending == 0 || !Transient(a.err) {
					return a.value, hedged, a.err
				}
			case <-silence:
				silence = nil
			}
		}
		r.store.Suspect(sent)
	}
}

// fetch makes a read, and repeats it after transient faults.
func fetch[T any](ctx context.Context, r *retrier, read func(context.Context) (T, error)) (T, error) {
	for {
		value, _, err := attempt(ctx, r, read)
		if err == nil {
			return value, nil
		}
		if err = r.afterFault(ctx, err); err != nil {
			return value, err
		}
	}
}

// List reads one page of the Leases in a namespace.
func List(
	ctx context.Context, s *store.Store, namespace string, opts metav1.ListOptions,
) (*coordinationv1.LeaseList, error) {
	return fetch(ctx, newRetrier(ctx, Brief(), s, namespace),
		func(ctx context.Context) (*coordinationv1.LeaseList, error) {
			return s.List(ctx, namespace, opts)
		})
}

// UntilWon calls try until it wins its race or fails, with a growing pause in between.
func UntilWon(ctx context.Context, try func() (won bool, err error)) error {
	r := newRetrier(ctx, Brief(), nil, "")
	for {
		won, err := try()
		if err == nil && !won {
			err = r.afterRace(ctx)
		}
		if err != nil || won {
			return err
		}
	}
}

// Transient reports whether err may go away by itself, so that a call that waits should keep waiting.
func Transient(err error) bool {
	fault := store.FaultOf(err)
	return fault == store.Transient || fault == store.Busy || errors.Is(err, errContended)
}

// Sleep reports whether ctx outlasted d.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	}
	return ctx.Err() == nil
}
