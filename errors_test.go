package leaselock_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientgofake "k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// An Acquire with no time limit returns only if it sees that its error will last.

func TestADeniedVerbIsNamed(t *testing.T) {
	onServers(t, func(e *env) {
		verbs := []string{"get", "create", "patch", "delete"}
		for i, denied := range verbs {
			cfg := e.plane.User(e.T, e.key.Namespace, testenv.LeaseRule(slices.Delete(slices.Clone(verbs), i, i+1)...))
			l := e.peerAs(cfg, "a").lockOn(denied, leaselock.WithDeleteOnRelease())
			err := leaselock.Do(e.Context(), l, (&section{}).run)
			wantAPI(e.T, err, apierrors.IsForbidden, "needs the verb "+strconv.Quote(denied))
		}
	})
}

func TestAMissingNamespaceIsNamed(t *testing.T) {
	onServers(t, func(e *env) {
		e.key.Namespace = "nowhere"
		_, err := e.peer("a").lock().Acquire(e.Context())
		wantAPI(e.T, err, apierrors.IsNotFound, "namespace is missing")
	})
}

// terminate leaves the namespace terminating, since no controller runs to finish the job.
func (e *env) terminate() {
	e.Helper()
	must(e.T, e.plane.Clientset().CoreV1().Namespaces().Delete(e.Context(), e.key.Namespace, metav1.DeleteOptions{}))
	e.untilCreateFails(nil)
}

func (e *env) untilCreateFails(labels map[string]string) {
	e.Helper()
	testenv.Eventually(e.T, "admission to refuse a Lease", func() bool {
		probe := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "probe", Labels: labels}}
		_, err := e.admin.Create(e.Context(), probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err != nil
	})
}

func isTerminating(err error) bool {
	return apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause)
}

func TestATerminatingNamespaceAllowsOnlyExistingLeases(t *testing.T) {
	e := onServer(t)
	e.plant(coordinationv1.LeaseSpec{})
	e.terminate()
	a := e.peer("a")
	must(t, leaselock.Do(e.Context(), a.lock(), (&section{}).run))
	_, err := a.lockOn("new").Acquire(e.Context())
	wantAPI(t, err, isTerminating, "namespace is terminating")
}

func TestAnAdmissionDenialIsNotTakenForARace(t *testing.T) {
	onServers(t, func(e *env) {
		banned := map[string]string{"banned": e.key.Namespace}
		meta := metav1.ObjectMeta{Name: e.key.Namespace}
		must(e.T, e.ctrl.Create(e.Context(), &admissionv1.ValidatingAdmissionPolicy{
			ObjectMeta: meta,
			Spec: admissionv1.ValidatingAdmissionPolicySpec{
				MatchConstraints: &admissionv1.MatchResources{
					ObjectSelector: &metav1.LabelSelector{MatchLabels: banned},
					ResourceRules:  []admissionv1.NamedRuleWithOperations{{RuleWithOperations: leaseWrites[0]}},
				},
				Validations: []admissionv1.Validation{{Expression: "false", Message: "no such label here"}},
			},
		}))
		must(e.T, e.ctrl.Create(e.Context(), &admissionv1.ValidatingAdmissionPolicyBinding{
			ObjectMeta: meta,
			Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{
				PolicyName: meta.Name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny},
			},
		}))
		e.untilCreateFails(banned)
		e.plant(coordinationv1.LeaseSpec{})

		for _, name := range []string{"new", e.key.Name} {
			a := e.peer("a", leaselock.WithLabels(banned))
			_, err := a.lockOn(name).Acquire(e.Context())
			wantAPI(e.T, err, apierrors.IsInvalid, "no such label here", "denied by admission")
			equal(e.T, "writes", a.tap.Writes(), 1)
		}
	})
}

func failWith(err *apierrors.StatusError) testenv.Hook {
	return func(c testenv.Call) (*http.Response, error) { return c.Fail(err) }
}

func TestTransientFaultsAreRetried(t *testing.T) {
	for name, fault := range map[string]testenv.Hook{
		"429":        failWith(apierrors.NewTooManyRequests("slow down", 0)),
		"500":        failWith(apierrors.NewInternalError(errors.New("etcd"))),
		"503":        failWith(apierrors.NewServiceUnavailable("starting")),
		"504":        failWith(apierrors.NewTimeoutError("slow", 0)),
		"refused":    unreachable,
		"lost reply": loseReply,
	} {
		t.Run(name, func(t *testing.T) {
			e := onServer(t)
			a := e.peer("a")
			l := a.lock(leaselock.WithDeleteOnRelease())
			a.tap.Once("get", fault)
			held, err := l.TryAcquire(e.Context())
			must(t, err)
			a.tap.Once("patch", fault)
			must(t, l.Renew(held))
			a.tap.Once("delete", fault)
			must(t, l.Release(held))
			equal(t, "Lease", e.lease(), nil)

			l = a.lock()
			for _, verb := range []string{"create", "patch"} {
				a.tap.Once(verb, fault)
				next, err := l.TryAcquire(e.Context())
				must(t, err)
				above(t, "the next token", token(next), token(held))
				a.tap.Once("patch", fault)
				must(t, l.Release(next))
				equal(t, "holder", e.holder(), "")
				held = next
			}
		})
	}
}

func TestOnlyAWaitingCallRetriesWithoutBound(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		a.tap.Set(failWith(apierrors.NewServiceUnavailable("starting")))
		_, err := a.lock().TryAcquire(e.Context())
		wantAPI(e.T, err, apierrors.IsServiceUnavailable)
		equal(e.T, "requests", a.tap.Count(), 7)

		_, err = a.lock().Acquire(e.within(3 * time.Second))
		wantErr(e.T, err, context.DeadlineExceeded)
		wantAPI(e.T, err, apierrors.IsServiceUnavailable)

		var calls atomic.Int32
		a.tap.Set(func(c testenv.Call) (*http.Response, error) {
			if calls.Add(1) <= 10 {
				return nil, syscall.ECONNREFUSED
			}
			return c.Send()
		})
		e.acquire(e.Context(), a.lock(leaselock.WithTTL(3*time.Second)))
	})
}

func TestAnErrorOfUnknownSortEndsAWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, boom := clientgofake.NewClientset(), errors.New("boom")
		fake.PrependReactor("*", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
			return true, nil, boom
		})
		_, err := clientsetEnv(t, fake).peer("a").lock().Acquire(t.Context())
		wantErr(t, err, boom)
	})
}

func TestAWriteThatIsUndoneIsNotRepeatedForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake := clientgofake.NewClientset()
		e := clientsetEnv(t, fake)
		e.peer("a").claim("a", anHour)
		unchanged := e.lease()
		fake.PrependReactor("patch", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
			return true, unchanged, nil
		})
		_, err := e.peer("b").lock().Acquire(t.Context())
		wantAPI(t, err, failed, "mutating admission")
	})
}

func TestHeldErrorTextIsStable(t *testing.T) {
	everywhere(t, func(e *env) {
		a, b := e.peer("a").lock(), e.peer("b").lock()
		for range 2 {
			held := e.acquire(e.Context(), a)
			_, err := b.TryAcquire(e.Context())
			equal(e.T, "text", err.Error(), "leaselock: acquire "+e.key.String()+`: held by "a"`)
			equal(e.T, "key", wantHeld(e.T, err, "a").Key, e.key)
			must(e.T, a.Release(held))
		}
	})
}
