package leaselock_test

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// peer is a Client of its own, as another process would have.
type peer struct {
	*leaselock.Client
	e   *env
	tap *testenv.Tap // sees nothing on a fake
}

func (e *env) peer(identity string, opts ...leaselock.Option) *peer {
	e.Helper()
	cfg := &rest.Config{}
	if e.plane != nil {
		cfg = e.plane.Config()
	} else if e.port != nil {
		cfg = e.port.Config()
	}
	return e.peerAs(cfg, identity, opts...)
}

func (e *env) peerAs(cfg *rest.Config, identity string, opts ...leaselock.Option) *peer {
	e.Helper()
	tap := &testenv.Tap{}
	opts = append([]leaselock.Option{leaselock.WithIdentity(identity), leaselock.WithLogger(logr.Discard())}, opts...)
	c, err := e.connect(tap.Wrap(cfg), opts...)
	must(e.T, err)
	return &peer{Client: c, e: e, tap: tap}
}

func (p *peer) lock(opts ...leaselock.Option) *leaselock.Lock {
	p.e.Helper()
	return p.lockOn(p.e.key.Name, opts...)
}

func (p *peer) lockOn(name string, opts ...leaselock.Option) *leaselock.Lock {
	p.e.Helper()
	l, err := p.NewLock(p.e.at(name).key, opts...)
	must(p.e.T, err)
	return l
}

func (p *peer) reader(opts ...leaselock.Option) *leaselock.Lock {
	p.e.Helper()
	l, err := p.NewReadLock(p.e.key, opts...)
	must(p.e.T, err)
	return l
}

func (p *peer) semaphore(limit int, opts ...leaselock.Option) *leaselock.Lock {
	p.e.Helper()
	l, err := p.NewSemaphore(p.e.key, limit, opts...)
	must(p.e.T, err)
	return l
}

// acquire fails the test unless l is granted within a minute. The hold is released when the test ends.
func (e *env) acquire(ctx context.Context, l *leaselock.Lock) context.Context {
	e.Helper()
	return e.granted(e.start(ctx, l))
}

// attempt is an Acquire in progress.
type attempt struct {
	done chan struct{}
	held context.Context //nolint:containedctx // It is the result.
	err  error
}

func (e *env) start(ctx context.Context, l *leaselock.Lock) *attempt {
	a := &attempt{done: make(chan struct{})}
	go func() {
		defer close(a.done)
		a.held, a.err = l.Acquire(ctx)
	}()
	e.Cleanup(func() {
		<-a.done
		if a.err == nil && leaselock.Depth(a.held) > 0 {
			_ = l.Release(a.held)
		}
	})
	return a
}

func (e *env) granted(a *attempt) context.Context {
	e.Helper()
	e.await(a.done, "Acquire")
	must(e.T, a.err)
	return a.held
}

// waiting fails the test if a ends within a short while.
func (e *env) waiting(a *attempt) {
	e.Helper()
	select {
	case <-a.done:
		e.Fatalf("Acquire should still be waiting, but returned %v", a.err)
	case <-time.After(300 * time.Millisecond):
	}
}

func (e *env) await(done <-chan struct{}, what string) {
	e.Helper()
	select {
	case <-done:
	case <-time.After(time.Minute):
		e.Fatalf("gave up waiting for %s", what)
	}
}

// lost waits for held to end, and checks that its cause is ErrLost.
func (e *env) lost(held context.Context) {
	e.Helper()
	e.await(held.Done(), "the hold to end")
	wantErr(e.T, context.Cause(held), leaselock.ErrLost)
}

// busy checks that l is refused because holder has it.
func (e *env) busy(l *leaselock.Lock, holder string) {
	e.Helper()
	_, err := l.TryAcquire(e.Context())
	wantHeld(e.T, err, holder)
}

func (e *env) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(e.Context(), d)
	e.Cleanup(cancel)
	return ctx
}

// lease returns the stored Lease, or nil.
func (e *env) lease() *coordinationv1.Lease {
	e.Helper()
	lease, err := e.admin.Get(e.Context(), e.key.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	must(e.T, err)
	return lease
}

func (e *env) holder() string {
	e.Helper()
	if lease := e.lease(); lease != nil {
		return ptr.Deref(lease.Spec.HolderIdentity, "")
	}
	return ""
}

// plant stores a Lease as another implementation would.
func (e *env) plant(spec coordinationv1.LeaseSpec) {
	e.Helper()
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Namespace: e.key.Namespace, Name: e.key.Name}, Spec: spec,
	}
	_, err := e.admin.Create(e.Context(), lease, metav1.CreateOptions{})
	must(e.T, err)
}

func (e *env) edit(change func(*coordinationv1.Lease)) {
	e.Helper()
	must(e.T, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		lease := e.lease()
		change(lease)
		_, err := e.admin.Update(e.Context(), lease, metav1.UpdateOptions{})
		return err
	}))
}

// steal replaces the spec and keeps the annotations, as other implementations do.
func (e *env) steal(holder string) {
	e.Helper()
	e.edit(func(l *coordinationv1.Lease) { l.Spec = heldSpec(holder, time.Hour, 0) })
}

func (e *env) remove() {
	e.Helper()
	must(e.T, e.admin.Delete(e.Context(), e.key.Name, metav1.DeleteOptions{}))
}

// untouched runs f, and fails the test if the stored Lease changed meanwhile.
func (e *env) untouched(f func()) {
	e.Helper()
	before := e.lease().String()
	f()
	if after := e.lease().String(); after != before {
		e.Fatalf("the Lease changed\nfrom %s\nto   %s", before, after)
	}
}

func heldSpec(holder string, ttl, age time.Duration) coordinationv1.LeaseSpec {
	return coordinationv1.LeaseSpec{
		HolderIdentity: &holder, LeaseDurationSeconds: ptr.To(int32(ttl.Seconds())),
		AcquireTime: ago(age), RenewTime: ago(age),
	}
}

func ago(d time.Duration) *metav1.MicroTime {
	return &metav1.MicroTime{Time: time.Now().Add(-d).Truncate(time.Microsecond)}
}
