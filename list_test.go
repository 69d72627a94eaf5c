package leaselock_test

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// list returns "name=holder" for each Lease listed.
func (p *peer) list(selector labels.Selector) string {
	p.e.Helper()
	var found []string
	for s, err := range p.List(p.e.Context(), p.e.key.Namespace, selector) {
		must(p.e.T, err)
		found = append(found, s.Key.Name+"="+s.Holder)
	}
	slices.Sort(found)
	return strings.Join(found, " ")
}

func (p *peer) prune(selector labels.Selector, idle time.Duration) int {
	p.e.Helper()
	n, err := p.Prune(p.e.Context(), p.e.key.Namespace, selector, idle)
	must(p.e.T, err)
	return n
}

func TestListShowsOurLeasesBySelector(t *testing.T) {
	conformance(t, func(e *env) {
		a, blue := e.peer("a"), labels.Set{"pool": "blue"}
		e.acquire(e.Context(), a.lockOn("locked", leaselock.WithLabels(blue)))
		e.at("free").blocked()()
		a.claim("machine", anHour)
		e.at("foreign").plant(heldSpec("other", time.Hour, 0))
		equal(e.T, "label", e.lease().Labels["app.kubernetes.io/managed-by"], "leaselock")
		equal(e.T, "all", a.list(nil), "free= locked=a pool=machine")
		equal(e.T, "blue", a.list(blue.AsSelector()), "locked=a")
		equal(e.T, "nothing", a.list(labels.Nothing()), "")
	})
}

func TestListAndPruneErrors(t *testing.T) {
	c := offline(t)
	_, err := c.Prune(t.Context(), "default", nil, -1)
	wantAPI(t, err, isInvalid, "negative")
	_, err = c.Prune(t.Context(), "Bad", nil, 0)
	wantAPI(t, err, isInvalid, "namespace")
	_, err = c.Prune(t.Context(), "default", labels.SelectorFromValidatedSet(labels.Set{"a b": "c"}), 0)
	wantAPI(t, err, isInvalid, "selector")

	e := onServer(t)
	var last error
	for _, last = range e.peerAs(e.plane.User(t, e.key.Namespace, testenv.LeaseRule("get")), "a").List(e.Context(),
		e.key.Namespace, nil) {
		continue
	}
	wantAPI(t, last, apierrors.IsForbidden, `"list"`)
}

func TestPruneDeletesOnlyWhatIsOursAndLongIdle(t *testing.T) {
	everywhere(t, func(e *env) {
		a, second := e.peer("a", leaselock.WithMaxClockSkew(0)), leaselock.WithTTL(time.Second)
		e.at("free").blocked()()
		e.at("expired").peer("a").claim("a", second)
		e.at("held").blocked()
		e.at("forever").peer("a").claim("a", leaselock.WithoutExpiry())
		e.at("taken-by-another").blocked()()
		e.at("taken-by-another").edit(func(l *coordinationv1.Lease) { l.Spec = heldSpec("other", time.Second, 0) })
		e.at("created-by-another").plant(coordinationv1.LeaseSpec{})
		e.at("created-by-another").blocked()()
		names := a.names(second)
		must(e.T, names.Register(e.Context(), "", "the-name", app1))
		must(e.T, names.Register(e.Context(), "", "locked", app1))
		must(e.T, names.TryLock(e.Context(), "", "locked"))
		equal(e.T, "pruned at once", a.prune(nil, time.Minute), 0)

		time.Sleep(4100 * time.Millisecond)
		equal(e.T, "pruned too soon", a.prune(nil, time.Minute), 0)
		equal(e.T, "pruned outside the selector", a.prune(labels.Set{"k": "v"}.AsSelector(), 0), 0)
		equal(e.T, "pruned", a.prune(nil, time.Second), 2)
		equal(e.T, "gone", e.at("free").lease() == nil && e.at("expired").lease() == nil, true)
		equal(e.T, "pruned again", a.prune(nil, 0), 0)
	})
}

func TestPruneLosesARaceWithAnAcquisition(t *testing.T) {
	onServers(t, func(e *env) {
		e.blocked()()
		a := e.peer("a")
		a.tap.Once("delete", func(c testenv.Call) (*http.Response, error) {
			e.peer("b").claim("b", anHour)
			return c.Send()
		})
		equal(e.T, "pruned", a.prune(nil, 0), 0)
		equal(e.T, "holder", e.holder(), "b")
	})
}

func TestOnAFakeTheDeleterHoldsTheLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var e *env
		denied := apierrors.NewForbidden(coordinationv1.Resource("leases"), "", nil)
		e = controllerEnv(t, controllerfake.NewClientBuilder().WithInterceptorFuncs(interceptor.Funcs{
			Delete: func(context.Context, client.WithWatch, client.Object, ...client.DeleteOption) error {
				e.busy(e.peer("b").lock(), "leaselock-delete")
				return denied
			},
		}).Build())
		e.blocked()()
		_, err := e.peer("a").Prune(e.Context(), e.key.Namespace, nil, 0)
		wantErr(t, err, denied)
		equal(t, "holder after a failed delete", e.holder(), "")
	})
}
