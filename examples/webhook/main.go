// Command webhook runs a validating webhook that refuses duplicate names. The part to copy is validator.go.
package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

const path = "/validate-app"

var appLabels = map[string]string{"example.com/kind": "app"}

func main() { demo.Main(story, installWebhook) }

func installWebhook(env *envtest.Environment) {
	env.WebhookInstallOptions.ValidatingWebhooks = []*admissionv1.ValidatingWebhookConfiguration{{
		ObjectMeta: metav1.ObjectMeta{Name: "apps"},
		Webhooks: []admissionv1.ValidatingWebhook{{
			Name: "apps.example.com",
			ClientConfig: admissionv1.WebhookClientConfig{
				Service: &admissionv1.ServiceReference{Path: ptr.To(path[1:])},
			},
			SideEffects:             ptr.To(admissionv1.SideEffectClassNoneOnDryRun),
			AdmissionReviewVersions: []string{"v1"},
			ObjectSelector:          &metav1.LabelSelector{MatchLabels: appLabels},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Create, admissionv1.Update, admissionv1.Delete},
				Rule: admissionv1.Rule{
					APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"configmaps"},
				},
			}},
		}},
	}}
}

func newApp(id, name string) *app {
	return &app{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: id, Labels: appLabels},
		Data:       map[string]string{"displayName": name},
	}
}

func story(ctx context.Context, s demo.Stage) (err error) {
	leases, err := leaselock.NewForConfig(s.Config())
	if err != nil {
		return err
	}
	names, err := leases.NewRegistry("app")
	if err != nil {
		return err
	}
	at := s.Env.WebhookInstallOptions
	server := webhook.NewServer(webhook.Options{
		Host: at.LocalServingHost, Port: at.LocalServingPort, CertDir: at.LocalServingCertDir,
	})
	server.Register(path, admission.WithValidator(s.Admin.Scheme(), validator{names}))
	stop := demo.Serve(ctx, server.Start)
	defer func() { err = errors.Join(err, stop()) }()

	// The webhook is in force once the API server refuses a name that is known to be taken.
	if err := names.Register(ctx, "default", "probe", client.ObjectKey{Name: "nobody"}); err != nil {
		return err
	}
	if err := demo.Until(ctx, func() (bool, error) {
		return isTaken(s.Admin.Create(ctx, newApp("probe", "probe"), client.DryRunAll)), nil
	}); err != nil {
		return err
	}

	try := func(what string, err error) { s.Say(what+":", demo.Outcome(err)) }
	try("dry-run create a as Shop", s.Admin.Create(ctx, newApp("a", "Shop"), client.DryRunAll))
	try("create b as Shop", s.Admin.Create(ctx, newApp("b", "Shop")))
	try("dry-run create a as Shop", s.Admin.Create(ctx, newApp("a", "Shop"), client.DryRunAll))
	try("rename b to Store", s.Admin.Update(ctx, newApp("b", "Store")))
	try("create a as Shop", s.Admin.Create(ctx, newApp("a", "Shop")))
	try("rename a to Store", s.Admin.Update(ctx, newApp("a", "Store")))
	try("delete b", s.Admin.Delete(ctx, newApp("b", "")))
	try("rename a to Store", s.Admin.Update(ctx, newApp("a", "Store")))

	var wg sync.WaitGroup
	var admitted, refused atomic.Int32
	for i := range 10 {
		wg.Go(func() {
			if err := s.Admin.Create(ctx, newApp(fmt.Sprint("rival-", i), "Blog")); err == nil {
				admitted.Add(1)
			} else if isTaken(err) {
				refused.Add(1)
			}
		})
	}
	wg.Wait()
	s.Say(fmt.Sprintf("create 10 as Blog at once: %d admitted, %d refused", admitted.Load(), refused.Load()))
	return nil
}

func isTaken(err error) bool { return err != nil && strings.HasSuffix(err.Error(), "is taken") }
